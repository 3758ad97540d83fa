// A Hardhat network on the Amsterdam fork, which charges several times more gas for new state.
export default {
  networks: {
    node: {
      type: "edr-simulated",
      hardfork: "amsterdam",
      blockGasLimit: 200_000_000,
      // With the default cap of 16,777,216, Hardhat cannot estimate the deployment.
      transactionGasCap: false,
      initialBaseFeePerGas: 0,
      gasPrice: 0,
      allowBlocksWithSameTimestamp: true,
    },
  },
};
