import { fileURLToPath } from "node:url";

import solc from "solc/package.json" with { type: "json" };

import settings from "./contracts/settings.json" with { type: "json" };

// Use the compiler that package.json pins, as the Python build does, instead of downloading one.
const compilerPath = fileURLToPath(import.meta.resolve("solc/soljson.js"));

export default {
  solidity: { version: solc.version, path: compilerPath, settings },
  paths: { artifacts: "build/hardhat/artifacts", cache: "build/hardhat/cache" },
  networks: {
    // Gas is free, the fork matches evmVersion, and timestamps do not advance with each block.
    node: {
      type: "edr-simulated",
      initialBaseFeePerGas: 0,
      gasPrice: 0,
      hardfork: "shanghai",
      allowBlocksWithSameTimestamp: true,
    },
  },
};
