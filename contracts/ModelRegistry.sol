// SPDX-License-Identifier: UNLICENSED
pragma solidity 0.8.39;

import {Math} from "@openzeppelin/contracts/utils/math/Math.sol";
import {Agreements} from "./Agreements.sol";
import {Statements} from "./Statements.sol";

/// @title Model versions, and the votes that select each model's champion
/// @notice The local and global versions of a model name share one sequence of numbers.
abstract contract ModelRegistry is Agreements {
    /// @dev A global version has an `agreement`, and a local version has an `author`.
    struct Version {
        uint32 agreement;
        uint8 author;
        bool hasHyperparameters;
        bool wasChampion;
        bool isRevoked;
    }

    /// @dev The key hashes the model, the number and the digest, so a version takes one slot.
    mapping(bytes32 key => Version version) private _versions;

    /// @notice Emitted when a local or global version gets its number.
    /// @param model The Keccak-256 hash of the model's name.
    /// @param version The version number, from 1.
    /// @param digest The SHA-256 digest of the model file.
    event VersionPublished(bytes32 indexed model, uint256 version, bytes32 digest);

    function _publishVersion(bytes32 modelHash, bytes32 digest) internal returns (Version storage) {
        uint256 number = ++_getProfile(modelHash).versions;
        emit VersionPublished(modelHash, number, digest);
        return _versions[keccak256(abi.encode(modelHash, number, digest))];
    }

    function _registerLocalVersion(
        RuleContext memory context,
        Statements.RegisterLocal memory statement,
        bytes memory model,
        bool hasHyperparameters
    ) internal {
        _requireValidName(model);
        require(statement.digest != 0, EmptyDigest());
        Version storage version = _publishVersion(keccak256(model), statement.digest);
        version.author = uint8(context.member);
        version.hasHyperparameters = hasHyperparameters;
    }

    function _shareHyperparameters(
        RuleContext memory context,
        Statements.Share memory statement,
        bytes32 modelHash,
        bool hasHyperparameters
    ) internal {
        Version storage version = _requireVersion(modelHash, statement.version, statement.digest);
        require(version.author == context.member, NotAuthor(statement.version, context.member));
        require(!version.hasHyperparameters, AlreadyShared(statement.version));
        version.hasHyperparameters = hasHyperparameters;
    }

    function _promoteVersion(
        RuleContext memory context,
        Statements.Promote memory vote,
        bytes32 modelHash
    ) internal {
        Version storage version = _requireGlobalVersion(modelHash, vote.version, vote.digest);
        Profile storage profile = _requireVoter(context, modelHash, vote.epoch);
        _requireInForce(profile.agreement);
        require(profile.champion != vote.version, AlreadyChampion());
        uint256 quorum = _getAgreement(profile.agreement).promotionQuorum;
        if (_castVote(context, _getGoverningMembers(modelHash), quorum)) {
            version.wasChampion = true;
            _setChampion(profile, vote.version);
        }
    }

    /// @dev Version 0 with a zero digest leaves the model without a champion.
    function _rollBackChampion(
        RuleContext memory context,
        Statements.RollBack memory vote,
        bytes32 modelHash
    ) internal {
        if (vote.version != 0 || vote.digest != 0) {
            Version storage version = _requireGlobalVersion(modelHash, vote.version, vote.digest);
            require(version.wasChampion, NeverChampion(vote.version));
        }
        Profile storage profile = _requireVoter(context, modelHash, vote.epoch);
        require(profile.champion != vote.version, AlreadyChampion());
        if (_castDemotionVote(context, modelHash)) _setChampion(profile, vote.version);
    }

    function _revokeVersion(
        RuleContext memory context,
        Statements.Revoke memory vote,
        bytes32 modelHash
    ) internal {
        Version storage version = _requireVersion(modelHash, vote.version, vote.digest);
        if (version.author != 0) {
            require(version.author == context.member, NotAuthor(vote.version, context.member));
        } else {
            Profile storage profile = _requireVoter(context, modelHash, vote.epoch);
            if (!_castDemotionVote(context, modelHash)) return;
            if (profile.champion == vote.version) _setChampion(profile, 0);
        }
        version.isRevoked = true;
    }

    function _checkReport(
        RuleContext memory context,
        Statements.Report memory report,
        bytes32 modelHash
    ) internal view {
        Version storage version = _requireVersion(modelHash, report.version, report.digest);
        require(
            version.hasHyperparameters && version.author != context.member,
            NothingShared(report.version)
        );
    }

    function _checkAcknowledgement(
        RuleContext memory context,
        Statements.Acknowledge memory pull,
        bytes32 modelHash
    ) internal view {
        uint256 id = _requireGlobalVersion(modelHash, pull.version, pull.digest).agreement;
        Agreement storage agreement = _getAgreement(id);
        require(
            agreement.membersMayPull || _hasMember(agreement.participants, context.member),
            NotParticipant(context.member, id)
        );
    }

    /// @dev Counts a vote to roll back or revoke. The quorum is capped at the number of governing
    /// members, so that they can still retire a bad model after the agreement has ended.
    function _castDemotionVote(RuleContext memory context, bytes32 modelHash)
        private
        returns (bool)
    {
        uint256 voters = _getGoverningMembers(modelHash);
        uint256 quorum = _getAgreement(_getProfile(modelHash).agreement).promotionQuorum;
        return _castVote(context, voters, Math.min(quorum, _countMembers(voters)));
    }

    function _setChampion(Profile storage profile, uint256 number) private {
        profile.champion = uint32(number);
        ++profile.epoch;
    }

    /// @dev Returns the model's entry. Reverts unless the signer is a participant of the governing
    /// agreement and `epoch` is the model's current epoch.
    function _requireVoter(RuleContext memory context, bytes32 modelHash, uint256 epoch)
        private
        view
        returns (Profile storage profile)
    {
        profile = _getProfile(modelHash);
        _requireParticipant(context, profile.agreement);
        require(epoch == profile.epoch, StaleVote(epoch, profile.epoch));
    }

    /// @dev Returns the version. Reverts if it does not exist with `digest`, or is revoked.
    function _requireVersion(bytes32 modelHash, uint256 number, bytes32 digest)
        private
        view
        returns (Version storage version)
    {
        version = _versions[keccak256(abi.encode(modelHash, number, digest))];
        require(version.agreement != 0 || version.author != 0, UnknownVersion(number));
        require(!version.isRevoked, VersionRevoked(number));
    }

    function _requireGlobalVersion(bytes32 modelHash, uint256 number, bytes32 digest)
        private
        view
        returns (Version storage version)
    {
        version = _requireVersion(modelHash, number, digest);
        require(version.agreement != 0, NotGlobal(number));
    }
}
