// SPDX-License-Identifier: UNLICENSED
pragma solidity 0.8.39;

import {RevertReasons, Statements} from "./Statements.sol";

/// @title Members and their signing keys
/// @notice The founders are fixed at deployment. A majority of active members decides each change.
/// @dev A set of members is a bitmap in which bit `n` represents member `n`. Only what a rule
/// reads is stored. Clients get names, exchange keys and the hub from the `Recorded` events.
abstract contract Membership is RevertReasons {
    /// @notice An initial member.
    /// @param name The member's name, which never changes.
    /// @param account The address of its signing key.
    /// @param exchangeKey Its X25519 public key.
    struct Founder {
        string name;
        address account;
        bytes32 exchangeKey;
    }

    /// @dev The statement being applied. `member` is the signer's id. `contentHash` covers the
    /// kind and the fields but not the signer, so all votes for one proposal have the same hash.
    struct RuleContext {
        uint256 member;
        bytes32 contentHash;
    }

    /// @dev Bit `n` of `usedNonces` is set if the nonce `highestNonce - n` is used.
    struct SigningKey {
        uint8 member;
        bool isActive;
        uint32 highestNonce;
        uint208 usedNonces;
    }

    /// @dev Ids start at 1, so a set of members fits in a `uint128`.
    uint256 private constant MAX_MEMBERS = 127;
    uint256 private constant MAX_APPLICATIONS = 64;
    uint256 private constant MAX_NAME_BYTES = 64;
    /// @dev The width of `SigningKey.usedNonces`, in bits.
    uint256 private constant NONCE_WINDOW = 208;

    uint128 private _activeMembers;
    uint128 private _suspendedMembers;
    uint8 private _admittedCount;
    uint64 private _epoch;
    /// @dev Counts this epoch's applications. Anyone can apply, but only members can end an epoch.
    uint8 private _applicationCount;
    mapping(address account => SigningKey key) private _keys;
    mapping(uint256 member => address account) private _accounts;
    mapping(bytes32 nameHash => bool isTaken) private _takenNames;
    mapping(address account => bytes32 nameHash) private _applications;
    mapping(bytes32 contentHash => uint256 voters) private _votes;

    /// @notice Get the state that membership votes refer to.
    /// @return active The bitmap of active members.
    /// @return suspended The bitmap of suspended members.
    /// @return epoch The number of membership changes so far.
    function membership() external view returns (uint256 active, uint256 suspended, uint256 epoch) {
        return (_activeMembers, _suspendedMembers, _epoch);
    }

    /// @notice Get the active member whose current signing key has the address `account`.
    /// @param account The address of a signing key.
    /// @return The member's id, or 0 if there is no such member.
    function memberAt(address account) public view returns (uint256) {
        SigningKey storage key = _keys[account];
        return key.isActive ? key.member : 0;
    }

    function _addFounder(Founder memory founder) internal {
        _requireValidName(bytes(founder.name));
        _requireAdmissible(founder.account, keccak256(bytes(founder.name)));
        _addMember(founder.account, keccak256(bytes(founder.name)));
    }

    function _addApplication(address account, bytes memory name) internal {
        _requireUnusedKey(account);
        // An application is immutable. Otherwise earlier votes could admit a different name or key.
        require(_applications[account] == 0, KeyTaken(account));
        _requireValidName(name);
        require(!_takenNames[keccak256(name)], NameTaken());
        require(_applicationCount < MAX_APPLICATIONS, TooManyApplications(MAX_APPLICATIONS));
        _applications[account] = keccak256(name);
        ++_applicationCount;
    }

    function _admitMember(RuleContext memory context, Statements.Admit memory vote) internal {
        bytes32 nameHash = _applications[vote.applicant];
        require(nameHash != 0, NoApplication(vote.applicant));
        _requireAdmissible(vote.applicant, nameHash);
        if (_castMembershipVote(context, vote.epoch)) {
            delete _applications[vote.applicant];
            _addMember(vote.applicant, nameHash);
        }
    }

    function _suspendMember(RuleContext memory context, Statements.Suspend memory vote) internal {
        require(_hasMember(_activeMembers, vote.member), WrongStanding(vote.member));
        _requireOtherActiveMember(vote.member);
        if (_castMembershipVote(context, vote.epoch)) {
            _setStatus({member: vote.member, isActive: false, isSuspended: true});
        }
    }

    function _reinstateMember(RuleContext memory context, Statements.Reinstate memory vote)
        internal
    {
        require(_hasMember(_suspendedMembers, vote.member), WrongStanding(vote.member));
        if (_castMembershipVote(context, vote.epoch)) {
            _setStatus({member: vote.member, isActive: true, isSuspended: false});
        }
    }

    function _removeMember(RuleContext memory context, Statements.Remove memory vote) internal {
        _requireActiveOrSuspended(vote.member);
        _requireOtherActiveMember(vote.member);
        if (_castMembershipVote(context, vote.epoch)) {
            _setStatus({member: vote.member, isActive: false, isSuspended: false});
        }
    }

    function _leaveConsortium(RuleContext memory context) internal {
        _requireOtherActiveMember(context.member);
        _setStatus({member: context.member, isActive: false, isSuspended: false});
        _incrementEpoch();
    }

    /// @dev The epoch is unchanged. Otherwise one member could invalidate every open vote by
    /// rotating its keys repeatedly.
    function _rotateKeys(RuleContext memory context, Statements.RotateKeys memory keys) internal {
        _requireUnusedKey(keys.account);
        _setKey(context.member, keys.account);
    }

    function _replaceKeys(RuleContext memory context, Statements.ReplaceKeys memory vote) internal {
        _requireActiveOrSuspended(vote.member);
        _requireUnusedKey(vote.account);
        if (_castMembershipVote(context, vote.epoch)) _setKey(vote.member, vote.account);
    }

    /// @dev Marks `nonce` as used, and returns whether it was unused. Nonces are accepted in any
    /// order within `NONCE_WINDOW` of the highest, and older ones count as used. The window shares
    /// the key's storage slot, so a statement never allocates a slot for its nonce.
    function _tryUseNonce(address account, uint32 nonce) internal returns (bool wasUnused) {
        SigningKey storage key = _keys[account];
        uint256 highestNonce = key.highestNonce;
        uint256 usedNonces = key.usedNonces;
        if (nonce > highestNonce) {
            usedNonces <<= nonce - highestNonce;
            highestNonce = nonce;
        }
        uint256 offset = highestNonce - nonce;
        wasUnused = offset < NONCE_WINDOW && (usedNonces >> offset) & 1 == 0;
        // One assignment lets the optimizer write the slot once.
        (key.highestNonce, key.usedNonces) = (
            uint32(highestNonce),
            uint208(usedNonces | (1 << offset))
        );
    }

    /// @dev Counts a membership vote, and starts a new epoch if the vote reaches a majority.
    function _castMembershipVote(RuleContext memory context, uint256 epoch)
        internal
        returns (bool hasPassed)
    {
        require(epoch == _epoch, StaleVote(epoch, _epoch));
        hasPassed = _castVote(context, _activeMembers, _countMembers(_activeMembers) / 2 + 1);
        if (hasPassed) _incrementEpoch();
    }

    /// @dev Counts a vote, and returns whether `quorum` of the `eligibleVoters` have cast it.
    function _castVote(RuleContext memory context, uint256 eligibleVoters, uint256 quorum)
        internal
        returns (bool)
    {
        uint256 previousVoters = _votes[context.contentHash];
        uint256 voters = previousVoters | _getMemberBit(context.member);
        if (_countMembers(voters & eligibleVoters) >= quorum) return true;
        // This check comes second because a repeated vote can reach a quorum that has decreased.
        require(voters != previousVoters, AlreadyVoted(context.member));
        _votes[context.contentHash] = voters;
        return false;
    }

    function _getActiveMembers() internal view returns (uint128) {
        return _activeMembers;
    }

    /// @dev Names are restricted to ASCII to prevent homoglyph spoofing.
    function _requireValidName(bytes memory name) internal pure {
        require(name.length != 0 && name.length <= MAX_NAME_BYTES, BadName());
        for (uint256 i = 0; i < name.length; ++i) {
            bytes1 char = name[i];
            bool isAlphanumeric = (char >= "0" && char <= "9") ||
                (char >= "A" && char <= "Z") ||
                (char >= "a" && char <= "z");
            require(
                isAlphanumeric ||
                    (i != 0 && (char == " " || char == "." || char == "_" || char == "-")),
                BadName()
            );
        }
    }

    /// @dev Returns 0 for an id above `MAX_MEMBERS`.
    function _getMemberBit(uint256 member) internal pure returns (uint128) {
        return uint128(1 << member);
    }

    function _hasMember(uint256 members, uint256 member) internal pure returns (bool) {
        return members & _getMemberBit(member) != 0;
    }

    function _countMembers(uint256 members) internal pure returns (uint256 count) {
        for (; members != 0; members &= members - 1) ++count;
    }

    function _incrementEpoch() private {
        ++_epoch;
        _applicationCount = 0;
    }

    function _addMember(address account, bytes32 nameHash) private {
        uint8 member = ++_admittedCount;
        _takenNames[nameHash] = true;
        _activeMembers |= _getMemberBit(member);
        _setKey(member, account);
    }

    function _setKey(uint256 member, address account) private {
        _keys[_accounts[member]].isActive = false;
        _accounts[member] = account;
        _keys[account].member = uint8(member);
        _keys[account].isActive = _hasMember(_activeMembers, member);
    }

    function _setStatus(uint256 member, bool isActive, bool isSuspended) private {
        uint128 bit = _getMemberBit(member);
        _activeMembers = isActive ? _activeMembers | bit : _activeMembers & ~bit;
        _suspendedMembers = isSuspended ? _suspendedMembers | bit : _suspendedMembers & ~bit;
        _keys[_accounts[member]].isActive = isActive;
    }

    function _requireAdmissible(address account, bytes32 nameHash) private view {
        _requireUnusedKey(account);
        require(!_takenNames[nameHash], NameTaken());
        require(_admittedCount < MAX_MEMBERS, ConsortiumFull(MAX_MEMBERS));
    }

    function _requireUnusedKey(address account) private view {
        require(account != address(0) && _keys[account].member == 0, KeyTaken(account));
    }

    function _requireActiveOrSuspended(uint256 member) private view {
        require(_hasMember(_activeMembers | _suspendedMembers, member), WrongStanding(member));
    }

    function _requireOtherActiveMember(uint256 member) private view {
        require(_activeMembers != _getMemberBit(member), LastMember());
    }
}
