// SPDX-License-Identifier: UNLICENSED
pragma solidity 0.8.39;

import {Membership} from "./Membership.sol";
import {Statements} from "./Statements.sol";

/// @title Sharing agreements
/// @notice An agreement takes effect once all its participants have signed it. The last agreement
/// to take effect for a model governs that model.
/// @dev The JSON policy is only in the `Recorded` event. The statement repeats the terms that the
/// contract enforces, and each node checks that they match the policy before it signs.
abstract contract Agreements is Membership {
    /// @notice The status of an agreement. `Unknown` means that no agreement has the id.
    enum AgreementStatus {
        Unknown,
        Proposed,
        InForce,
        Withdrawn,
        Amended,
        Expired
    }

    /// @dev A round reads only the fields up to `recordedStatus`, which share one storage slot.
    /// `recordedStatus` ignores the expiry time, which `agreementStatus` applies.
    struct Agreement {
        uint128 participants;
        uint40 expiry;
        uint24 maxRounds;
        uint24 roundCount;
        uint8 roundQuorum;
        uint8 promotionQuorum;
        bool membersMayPull;
        AgreementStatus recordedStatus;
        uint128 signers;
        uint128 withdrawnMembers;
        bytes32 modelHash;
        bytes32 policyDigest;
        uint256 amendedId;
        uint256 spentBudget;
    }

    /// @notice The registry entry of a model name.
    /// @param versions The number of versions.
    /// @param agreement The id of the governing agreement, or 0.
    /// @param champion The champion's version number, or 0.
    /// @param epoch The number of changes of the champion or the governing agreement.
    struct Profile {
        uint32 versions;
        uint32 agreement;
        uint32 champion;
        uint64 epoch;
    }

    uint32 private _agreementCount;
    mapping(uint256 id => Agreement agreement) private _agreements;
    mapping(bytes32 modelHash => Profile profile) private _profiles;

    /// @notice Get the status of an agreement, taking its expiry time into account.
    /// @param id The agreement's id, from 1.
    /// @return status The status at the block timestamp.
    function agreementStatus(uint256 id) public view returns (AgreementStatus status) {
        status = _agreements[id].recordedStatus;
        if (_isOpen(status) && block.timestamp >= _agreements[id].expiry) {
            return AgreementStatus.Expired;
        }
    }

    /// @notice Get the registry entry of a model.
    /// @param model The model's name.
    /// @return The entry. All its fields are 0 if the name has never been used.
    function profileOf(string calldata model) external view returns (Profile memory) {
        return _profiles[keccak256(bytes(model))];
    }

    function _proposeAgreement(
        RuleContext memory context,
        Statements.ProposeAgreement memory terms,
        bytes memory model,
        bytes memory policy
    ) internal {
        uint256 id = ++_agreementCount;
        _requireValidName(model);
        require(_areTermsValid(terms), BadTerms());
        require(_hasMember(terms.participants, context.member), NotParticipant(context.member, id));
        if (terms.amends != 0) _requireParticipant(context, terms.amends);
        _requireGoverningMembers(keccak256(model), terms.participants);

        Agreement storage agreement = _agreements[id];
        agreement.participants = uint128(terms.participants);
        agreement.expiry = uint40(terms.expiry);
        agreement.maxRounds = uint24(terms.maxRounds);
        agreement.roundQuorum = uint8(terms.roundQuorum);
        agreement.promotionQuorum = uint8(terms.promotionQuorum);
        agreement.membersMayPull = terms.membersMayPull;
        agreement.recordedStatus = AgreementStatus.Proposed;
        agreement.modelHash = keccak256(model);
        agreement.policyDigest = sha256(policy);
        agreement.amendedId = terms.amends;
    }

    function _signAgreement(RuleContext memory context, Statements.SignAgreement memory signature)
        internal
    {
        uint256 id = signature.agreement;
        Agreement storage agreement = _requireParticipant(context, id);
        require(agreementStatus(id) == AgreementStatus.Proposed, NotProposed(id));
        require(signature.digest == agreement.policyDigest, WrongPolicy(id));
        require(!_hasMember(agreement.signers, context.member), AlreadyVoted(context.member));
        _requireGoverningMembers(agreement.modelHash, agreement.participants);

        agreement.signers |= _getMemberBit(context.member);
        if (agreement.signers != agreement.participants) return;
        agreement.recordedStatus = AgreementStatus.InForce;
        _endAgreement(agreement.amendedId, AgreementStatus.Amended);
        Profile storage profile = _profiles[agreement.modelHash];
        profile.agreement = uint32(id);
        ++profile.epoch;
    }

    function _withdrawFromAgreement(
        RuleContext memory context,
        Statements.Withdraw memory withdrawal
    ) internal {
        Agreement storage agreement = _requireParticipant(context, withdrawal.agreement);
        agreement.withdrawnMembers |= _getMemberBit(context.member);
        _endAgreement(withdrawal.agreement, AgreementStatus.Withdrawn);
    }

    function _getAgreement(uint256 id) internal view returns (Agreement storage) {
        return _agreements[id];
    }

    function _getProfile(bytes32 modelHash) internal view returns (Profile storage) {
        return _profiles[modelHash];
    }

    /// @dev Returns agreement `id`. Reverts unless the signer is a participant and has not
    /// withdrawn.
    function _requireParticipant(RuleContext memory context, uint256 id)
        internal
        view
        returns (Agreement storage)
    {
        require(
            _hasMember(_getRemainingParticipants(id), context.member),
            NotParticipant(context.member, id)
        );
        return _agreements[id];
    }

    function _requireInForce(uint256 id) internal view {
        require(agreementStatus(id) == AgreementStatus.InForce, NotInForce(id));
    }

    /// @dev Returns the members who vote on the model's versions, and whom its next agreement must
    /// include.
    function _getGoverningMembers(bytes32 modelHash) internal view returns (uint256) {
        return _getRemainingParticipants(_profiles[modelHash].agreement) & _getActiveMembers();
    }

    function _endAgreement(uint256 id, AgreementStatus finalStatus) private {
        if (_isOpen(agreementStatus(id))) _agreements[id].recordedStatus = finalStatus;
    }

    function _getRemainingParticipants(uint256 id) private view returns (uint128) {
        return _agreements[id].participants & ~_agreements[id].withdrawnMembers;
    }

    /// @dev Without this check, a member could take control of a model's champion through an
    /// agreement in which it is the only participant.
    function _requireGoverningMembers(bytes32 modelHash, uint256 participants) private view {
        require(
            _getGoverningMembers(modelHash) & ~participants == 0,
            StewardsMissing(_profiles[modelHash].agreement)
        );
    }

    function _areTermsValid(Statements.ProposeAgreement memory terms) private view returns (bool) {
        uint256 participantCount = _countMembers(terms.participants);
        return
            terms.participants & ~uint256(_getActiveMembers()) == 0 &&
            _isInRange(terms.roundQuorum, 1, participantCount) &&
            _isInRange(terms.promotionQuorum, 1, participantCount) &&
            _isInRange(terms.maxRounds, 1, type(uint24).max) &&
            _isInRange(terms.expiry, block.timestamp + 1, type(uint40).max);
    }

    function _isInRange(uint256 value, uint256 min, uint256 max) private pure returns (bool) {
        return min <= value && value <= max;
    }

    function _isOpen(AgreementStatus status) private pure returns (bool) {
        return status == AgreementStatus.Proposed || status == AgreementStatus.InForce;
    }
}
