// SPDX-License-Identifier: UNLICENSED
pragma solidity 0.8.39;

import {ModelRegistry} from "./ModelRegistry.sol";
import {Statements} from "./Statements.sol";

/// @title Training rounds
/// @notice A round publishes a global version once every member of its roster has submitted the
/// same digest. Deadlines take effect without a transaction, so every round ends.
abstract contract Rounds is ModelRegistry {
    /// @notice The status of a round. `Unknown` means that no round has the id.
    enum RoundStatus {
        Unknown,
        Joining,
        Training,
        Published,
        Aborted
    }

    /// @dev `pendingMembers` holds those who have joined and not yet submitted a result.
    /// `hasDeclines` lets a join skip reading `declinedMembers`, which is in another storage slot.
    /// `recordedStatus` ignores the deadlines, which `roundStatus` applies.
    struct Round {
        uint128 pendingMembers;
        uint40 joinDeadline;
        uint40 deadline;
        uint32 agreement;
        RoundStatus recordedStatus;
        bool hasDeclines;
        uint128 declinedMembers;
        bytes32 digest;
    }

    /// @dev An agreement's privacy budget. A round's share is charged when the round is proposed,
    /// and is never refunded.
    uint256 private constant TOTAL_BUDGET = 1_000_000;

    uint32 private _nextRoundId = 1;
    mapping(uint256 id => Round round) private _rounds;

    /// @notice Get the status of a round, taking its deadlines into account.
    /// @param id The round's id, from 1.
    /// @return status The status at the block timestamp.
    function roundStatus(uint256 id) public view returns (RoundStatus status) {
        Round storage round = _rounds[id];
        status = round.recordedStatus;
        if (status == RoundStatus.Unknown && id != 0 && id < _nextRoundId) {
            return RoundStatus.Published; // `_submitResult` deletes a round that it publishes.
        }
        if (status == RoundStatus.Joining && block.timestamp >= round.joinDeadline) {
            uint256 quorum = _getAgreement(round.agreement).roundQuorum;
            bool hasQuorum = _countMembers(round.pendingMembers) >= quorum;
            status = hasQuorum ? RoundStatus.Training : RoundStatus.Aborted;
        }
        if (status == RoundStatus.Training && block.timestamp >= round.deadline) {
            return RoundStatus.Aborted;
        }
    }

    function _proposeRound(RuleContext memory context, Statements.ProposeRound memory proposal)
        internal
    {
        uint256 id = proposal.agreement;
        Agreement storage agreement = _requireParticipant(context, id);
        _requireInForce(id);
        require(agreement.roundCount < agreement.maxRounds, RoundsSpent(id, agreement.maxRounds));
        require(
            block.timestamp < proposal.joinDeadline &&
                proposal.joinDeadline <= proposal.deadline &&
                proposal.deadline <= agreement.expiry,
            BadDeadlines()
        );
        if (proposal.budget != 0) {
            uint256 remainingBudget = TOTAL_BUDGET - agreement.spentBudget;
            require(proposal.budget <= remainingBudget, BudgetSpent(id, remainingBudget));
            agreement.spentBudget += proposal.budget;
        }

        ++agreement.roundCount;
        Round storage round = _rounds[_nextRoundId];
        ++_nextRoundId;
        round.joinDeadline = uint40(proposal.joinDeadline);
        round.deadline = uint40(proposal.deadline);
        round.agreement = uint32(id);
        round.recordedStatus = RoundStatus.Joining;
    }

    function _joinRound(RuleContext memory context, Statements.Join memory join) internal {
        Round storage round = _requireNoResponse(context, join.round);
        _requireInForce(round.agreement);
        round.pendingMembers |= _getMemberBit(context.member);
        _closeRosterIfComplete(round);
    }

    function _closeRoster(RuleContext memory context, Statements.CloseRoster memory statement)
        internal
    {
        _requirePendingResult(context, statement.round).recordedStatus = RoundStatus.Training;
    }

    /// @dev Aborts the round if the signer had joined it, or if it can no longer reach its quorum.
    function _declineRound(RuleContext memory context, Statements.Decline memory decline) internal {
        Round storage round = _rounds[decline.round];
        if (roundStatus(decline.round) != RoundStatus.Joining) {
            _requirePendingResult(context, decline.round).recordedStatus = RoundStatus.Aborted;
        } else if (_hasMember(round.pendingMembers, context.member)) {
            round.recordedStatus = RoundStatus.Aborted;
        } else {
            _requireNoResponse(context, decline.round);
            round.declinedMembers |= _getMemberBit(context.member);
            round.hasDeclines = true;
            Agreement storage agreement = _getAgreement(round.agreement);
            uint256 candidates = agreement.participants & ~round.declinedMembers;
            if (_countMembers(candidates) < agreement.roundQuorum) {
                round.recordedStatus = RoundStatus.Aborted;
            } else {
                _closeRosterIfComplete(round);
            }
        }
    }

    function _submitResult(RuleContext memory context, Statements.Push memory result) internal {
        Round storage round = _requirePendingResult(context, result.round);
        require(result.digest != 0, EmptyDigest());

        round.pendingMembers &= ~_getMemberBit(context.member);
        bytes32 expectedDigest = round.digest;
        if (expectedDigest != 0 && expectedDigest != result.digest) {
            round.recordedStatus = RoundStatus.Aborted;
        } else if (round.pendingMembers != 0) {
            round.recordedStatus = RoundStatus.Training;
            round.digest = result.digest;
        } else {
            uint32 id = round.agreement;
            delete _rounds[result.round]; // No rule reads it again, and deleting it refunds gas.
            _publishVersion(_getAgreement(id).modelHash, result.digest).agreement = id;
        }
    }

    function _closeRosterIfComplete(Round storage round) private {
        if (_getResponders(round) == _getAgreement(round.agreement).participants) {
            round.recordedStatus = RoundStatus.Training;
        }
    }

    /// @dev Returns the members who have joined or declined a round that is still joining.
    function _getResponders(Round storage round) private view returns (uint128) {
        return
            round.hasDeclines ? round.pendingMembers | round.declinedMembers : round.pendingMembers;
    }

    /// @dev Returns round `id`. Reverts unless it is joining, and the signer is a participant who
    /// has neither joined nor declined it.
    function _requireNoResponse(RuleContext memory context, uint256 id)
        private
        view
        returns (Round storage round)
    {
        require(roundStatus(id) == RoundStatus.Joining, NotJoining(id));
        round = _rounds[id];
        uint256 agreementId = round.agreement;
        bool isParticipant = _hasMember(_getAgreement(agreementId).participants, context.member);
        require(isParticipant, NotParticipant(context.member, agreementId));
        require(
            !_hasMember(_getResponders(round), context.member),
            AlreadyAnswered(context.member, id)
        );
    }

    /// @dev Returns round `id`. Reverts unless it is training and lacks the signer's result.
    function _requirePendingResult(RuleContext memory context, uint256 id)
        private
        view
        returns (Round storage round)
    {
        require(roundStatus(id) == RoundStatus.Training, NotTraining(id));
        round = _rounds[id];
        require(_hasMember(round.pendingMembers, context.member), NotAwaited(id, context.member));
    }
}
