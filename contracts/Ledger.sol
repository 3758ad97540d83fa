// SPDX-License-Identifier: UNLICENSED
pragma solidity 0.8.39;

import {ECDSA} from "@openzeppelin/contracts/utils/cryptography/ECDSA.sol";
import {Rounds} from "./Rounds.sol";
import {Kind, Statements} from "./Statements.sol";

/// @title A consortium's ledger
/// @notice The only deployed contract. It verifies members' EIP-712 statements, which any account
/// may submit, applies them, and appends each to a hash chain. It has no owner and holds no funds.
/// @dev A head of the hash chain is 28 bytes of hash followed by a 4-byte statement count.
contract Ledger is Rounds {
    /// @notice A signed statement.
    /// @dev Four separate words in place of `header` would cost 1,900 more gas per statement.
    /// @param header From the most significant byte: the kind (3 bytes), the expiry time (5), the
    /// nonce (4) and the signer's address (20).
    /// @param anchor A recent head, which binds the statement to this ledger's history.
    /// @param fields One 32-byte word for each fixed-size field of the kind.
    /// @param texts The string fields of the kind.
    /// @param r The first half of the ERC-2098 compact signature.
    /// @param vs The second half of the ERC-2098 compact signature.
    struct Signed {
        uint256 header;
        bytes32 anchor;
        bytes fields;
        bytes[] texts;
        bytes32 r;
        bytes32 vs;
    }

    /// @dev The bit offsets of the fields of `Signed.header`. The signer is at offset 0.
    uint256 private constant NONCE_OFFSET = 160;
    uint256 private constant EXPIRY_OFFSET = 192;
    uint256 private constant KIND_OFFSET = 232;

    uint256 private constant WORD_BYTES = 32;
    /// @dev The EIP-191 prefix and version byte of EIP-712 typed data.
    bytes2 private constant TYPED_DATA_PREFIX = 0x1901;
    /// @dev The number of heads before the current one that are accepted as an anchor.
    uint256 private constant RECENT_HEAD_COUNT = 128;
    uint256 private constant MAX_TEXT_BYTES = 16_384;
    /// @dev The seconds by which a seal's date may be later than the block timestamp.
    uint256 private constant MAX_CLOCK_SKEW = 60;

    /// @notice The consortium id: the hash of a random salt, the first hub and the founders.
    bytes32 public immutable CONSORTIUM;
    bytes32 private immutable DOMAIN_SEPARATOR;

    bytes32 private _head;
    /// @dev A ring buffer, indexed by each head's statement count.
    bytes32[RECENT_HEAD_COUNT] private _recentHeads;
    mapping(bytes32 contentHash => uint256 signers) private _sealSigners;

    /// @notice Emitted for each accepted statement. The whole state follows from these events.
    /// @param head The head after the statement.
    /// @param time The block timestamp.
    /// @param statement The statement, as it was submitted.
    event Recorded(bytes32 indexed head, uint40 time, Signed statement);

    /// @notice Create a consortium.
    /// @param salt A random value, so that the same founders can create another consortium.
    /// @param hub The address of the first hub's signing key.
    /// @param founders The initial members, who get the ids from 1 in this order.
    constructor(bytes32 salt, address hub, Founder[] memory founders) {
        require(founders.length != 0, LastMember());
        bytes32 id = keccak256(abi.encode(salt, hub));
        for (uint256 i = 0; i < founders.length; ++i) {
            Founder memory founder = founders[i];
            _addFounder(founder);
            bytes32 nameHash = keccak256(bytes(founder.name));
            id = keccak256(abi.encode(id, founder.account, founder.exchangeKey, nameHash));
        }
        CONSORTIUM = id;
        DOMAIN_SEPARATOR = Statements.computeDomainSeparator(id);
        bytes32 genesisHead = _packHead(DOMAIN_SEPARATOR, 0);
        _head = genesisHead;
        // Overwriting a slot costs less gas than initializing it, so no statement initializes one.
        for (uint256 i = 0; i < RECENT_HEAD_COUNT; ++i) _recentHeads[i] = genesisHead;
    }

    /// @notice Record a batch of statements atomically. A statement whose nonce is already used is
    /// skipped, and the call reverts if all are skipped.
    /// @param batch The statements, in the order in which they are applied.
    function submit(Signed[] calldata batch) external {
        require(batch.length != 0, Malformed());
        bytes32 initialHead = _head;
        for (uint256 i = 0; i < batch.length; ++i) _recordStatement(batch[i]);
        // slither-disable-next-line incorrect-equality
        if (_head == initialHead) revert AlreadyUsed(uint32(batch[0].header >> NONCE_OFFSET));
    }

    /// @notice Get the current head of the hash chain.
    /// @return 28 bytes of hash, followed by the statement count in 4 bytes.
    function head() external view returns (bytes32) {
        return _head;
    }

    function _recordStatement(Signed calldata signed) private {
        uint256 header = signed.header;
        address signer = address(uint160(header));
        require(header >> KIND_OFFSET <= uint256(type(Kind).max), Malformed());
        Kind kind = Kind(header >> KIND_OFFSET);
        (bytes32 digest, bytes32 contentHash) = _hashStatement(kind, signed);
        // slither-disable-next-line unused-return
        (address recovered, , ) = ECDSA.tryRecover(digest, signed.r, signed.vs);
        require(recovered != address(0) && recovered == signer, BadSignature(signer));
        if (!_tryUseNonce(signer, uint32(header >> NONCE_OFFSET))) return;
        require(block.timestamp < uint40(header >> EXPIRY_OFFSET), Expired());
        _requireRecentHead(signed.anchor);

        if (kind == Kind.Apply) {
            _addApplication(signer, signed.texts[0]);
        } else {
            RuleContext memory context = RuleContext(memberAt(signer), contentHash);
            require(context.member != 0, NotMember(signer));
            if (kind <= Kind.Seal) _dispatchMembership(context, kind, signed.fields);
            else if (kind <= Kind.Push) _dispatchTraining(context, kind, signed);
            else if (kind <= Kind.Revoke) _dispatchVersion(context, kind, signed);
            else revert Malformed();
        }

        bytes32 previousHead = _head;
        uint32 count = _getStatementCount(previousHead);
        bytes32 nextHead = _packHead(
            keccak256(abi.encode(previousHead, digest, block.timestamp)),
            count + 1
        );
        _recentHeads[count % RECENT_HEAD_COUNT] = previousHead;
        _head = nextHead;
        emit Recorded(nextHead, uint40(block.timestamp), signed);
    }

    function _dispatchMembership(RuleContext memory context, Kind kind, bytes calldata fields)
        private
    {
        if (kind == Kind.Admit) {
            _admitMember(context, abi.decode(fields, (Statements.Admit)));
        } else if (kind == Kind.Suspend) {
            _suspendMember(context, abi.decode(fields, (Statements.Suspend)));
        } else if (kind == Kind.Reinstate) {
            _reinstateMember(context, abi.decode(fields, (Statements.Reinstate)));
        } else if (kind == Kind.Remove) {
            _removeMember(context, abi.decode(fields, (Statements.Remove)));
        } else if (kind == Kind.Leave) {
            _leaveConsortium(context);
        } else if (kind == Kind.RotateKeys) {
            _rotateKeys(context, abi.decode(fields, (Statements.RotateKeys)));
        } else if (kind == Kind.ReplaceKeys) {
            _replaceKeys(context, abi.decode(fields, (Statements.ReplaceKeys)));
        } else if (kind == Kind.ReplaceHub) {
            _castMembershipVote(context, abi.decode(fields, (Statements.ReplaceHub)).epoch);
        } else if (kind == Kind.Seal) {
            _recordSeal(context, abi.decode(fields, (Statements.Seal)));
        } else if (kind == Kind.Answer) {
            return; // A challenge response is only recorded. The hub accepts each challenge once.
        } else {
            revert Malformed();
        }
    }

    /// @dev The most frequent kinds are tested first, to save gas.
    function _dispatchTraining(RuleContext memory context, Kind kind, Signed calldata signed)
        private
    {
        bytes calldata fields = signed.fields;
        if (kind == Kind.Join) {
            _joinRound(context, abi.decode(fields, (Statements.Join)));
        } else if (kind == Kind.Push) {
            _submitResult(context, abi.decode(fields, (Statements.Push)));
        } else if (kind == Kind.Decline) {
            _declineRound(context, abi.decode(fields, (Statements.Decline)));
        } else if (kind == Kind.Withdraw) {
            _withdrawFromAgreement(context, abi.decode(fields, (Statements.Withdraw)));
        } else if (kind == Kind.ProposeRound) {
            _proposeRound(context, abi.decode(fields, (Statements.ProposeRound)));
        } else if (kind == Kind.CloseRoster) {
            _closeRoster(context, abi.decode(fields, (Statements.CloseRoster)));
        } else if (kind == Kind.SignAgreement) {
            _signAgreement(context, abi.decode(fields, (Statements.SignAgreement)));
        } else if (kind == Kind.ProposeAgreement) {
            _proposeAgreement(
                context,
                abi.decode(fields, (Statements.ProposeAgreement)),
                signed.texts[0],
                signed.texts[1]
            );
        } else {
            revert Malformed();
        }
    }

    /// @dev `texts[0]` is the model name. `texts[1]`, if the kind has it, is the hyperparameters.
    function _dispatchVersion(RuleContext memory context, Kind kind, Signed calldata signed)
        private
    {
        bytes calldata fields = signed.fields;
        bytes32 modelHash = keccak256(signed.texts[0]);
        if (kind == Kind.Promote) {
            _promoteVersion(context, abi.decode(fields, (Statements.Promote)), modelHash);
        } else if (kind == Kind.RollBack) {
            _rollBackChampion(context, abi.decode(fields, (Statements.RollBack)), modelHash);
        } else if (kind == Kind.Revoke) {
            _revokeVersion(context, abi.decode(fields, (Statements.Revoke)), modelHash);
        } else if (kind == Kind.Report) {
            _checkReport(context, abi.decode(fields, (Statements.Report)), modelHash);
        } else if (kind == Kind.Acknowledge) {
            _checkAcknowledgement(context, abi.decode(fields, (Statements.Acknowledge)), modelHash);
        } else if (kind == Kind.Share) {
            Statements.Share memory statement = abi.decode(fields, (Statements.Share));
            _shareHyperparameters(context, statement, modelHash, signed.texts[1].length != 0);
        } else if (kind == Kind.RegisterLocal) {
            _registerLocalVersion(
                context,
                abi.decode(fields, (Statements.RegisterLocal)),
                signed.texts[0],
                signed.texts[1].length != 0
            );
        } else {
            revert Malformed();
        }
    }

    /// @dev Only the first signature of a seal is checked for a recent head and a valid date.
    function _recordSeal(RuleContext memory context, Statements.Seal memory seal) private {
        uint256 signers = _sealSigners[context.contentHash];
        if (signers == 0) {
            _requireRecentHead(seal.head);
            require(seal.date <= block.timestamp + MAX_CLOCK_SKEW, BadDate());
        }
        require(!_hasMember(signers, context.member), AlreadyVoted(context.member));
        _sealSigners[context.contentHash] = signers | _getMemberBit(context.member);
    }

    /// @dev Checks the lengths of the statement's fields. Returns the signed EIP-712 hash, and the
    /// hash of the kind and the fields without the header and the anchor.
    function _hashStatement(Kind kind, Signed calldata signed)
        private
        view
        returns (bytes32 digest, bytes32 contentHash)
    {
        (bytes32 typeHash, uint256 wordCount, uint256 textCount) = Statements.getLayout(kind);
        bytes calldata fields = signed.fields;
        require(
            fields.length == WORD_BYTES * wordCount && signed.texts.length == textCount,
            Malformed()
        );
        bytes32[] memory textHashes = new bytes32[](textCount);
        for (uint256 i = 0; i < textCount; ++i) {
            bytes calldata text = signed.texts[i];
            require(text.length <= MAX_TEXT_BYTES, TextTooLong(text.length, MAX_TEXT_BYTES));
            textHashes[i] = keccak256(text);
        }
        uint256 header = signed.header;
        // The kind determines both lengths, so the packed encodings are unambiguous.
        // slither-disable-start encode-packed-collision
        bytes memory encoded = abi.encodePacked(
            typeHash,
            uint256(uint160(header)),
            uint256(uint32(header >> NONCE_OFFSET)),
            uint256(uint40(header >> EXPIRY_OFFSET)),
            signed.anchor,
            fields,
            textHashes
        );
        digest = keccak256(
            abi.encodePacked(TYPED_DATA_PREFIX, DOMAIN_SEPARATOR, keccak256(encoded))
        );
        contentHash = keccak256(abi.encodePacked(typeHash, fields, textHashes));
        // slither-disable-end encode-packed-collision
    }

    function _requireRecentHead(bytes32 claimedHead) private view {
        uint256 index = _getStatementCount(claimedHead) % RECENT_HEAD_COUNT;
        // slither-disable-next-line incorrect-equality
        require(claimedHead == _head || claimedHead == _recentHeads[index], UnknownHead());
    }

    function _packHead(bytes32 hash, uint32 statementCount) private pure returns (bytes32) {
        return bytes32(bytes28(hash)) | bytes32(uint256(statementCount));
    }

    function _getStatementCount(bytes32 packedHead) private pure returns (uint32) {
        return uint32(uint256(packedHead));
    }
}
