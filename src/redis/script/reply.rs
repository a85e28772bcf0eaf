//! Parses the decision script's reply, and converts it to a call's result.

use super::charge::{ChargeState, FallbackCharge};
use super::operation::{ScriptOperation, ScriptPayload};
use super::rules::RuleList;
use crate::{Decision, Reason, Source};

/// The rule index that a reply has for a denial by the in-flight rule.
const IN_FLIGHT_RULE_INDEX: usize = 16;
/// The rule index that a reply has for a denial by the lock-out.
const LOCKOUT_RULE_INDEX: usize = 17;
/// In a reply's code: the key has a queue.
const QUEUE_FLAG: usize = 1 << 2;
/// In a reply's code: the key is locked out after this denial.
const LOCKED_OUT_FLAG: usize = 1 << 8;
/// In a reply's code: the payload begins with a [`ChargeState`].
const CHARGE_STATE_FLAG: usize = 1 << 9;
/// In a reply's code: the key is paused, and the remaining time comes before all else in the payload.
const PAUSED_FLAG: usize = 1 << 10;
const PAYLOAD_LENGTH_SHIFT: u32 = 11;

/// The result of one operation, from Redis or from the fallback.
pub(in crate::redis) struct CallResult {
    pub(in crate::redis) decision: Decision,
    /// For a denied wait: whether to retry at the retry time. For a claim: whether another claim
    /// caused the denial.
    pub(in crate::redis) should_retry: bool,
    pub(in crate::redis) consumed: u64,
    pub(in crate::redis) payload: Option<ScriptPayload>,
    /// Redis's time in microseconds.
    pub(in crate::redis) time: u64,
    /// Each rule's balance as the script encoded it, if the admission may have to be undone.
    /// Otherwise empty.
    pub(in crate::redis) balances: Box<[u8]>,
    pub(in crate::redis) charge_state: ChargeState,
    pub(in crate::redis) fallback_charge: Option<FallbackCharge>,
    /// Whether the fallback has locked the key out for this denial.
    pub(in crate::redis) starts_lockout: bool,
    /// What is left of the key's pause in Redis, or 0.
    pub(in crate::redis) pause_nanos: u64,
}

impl CallResult {
    /// Returns the request that refunds all of this admission.
    pub(in crate::redis) fn create_undo(&self) -> ScriptOperation {
        ScriptOperation::Undo(self.consumed, self.encode_undo_token(&self.balances))
    }

    /// Returns the request that refunds `amount` of this reservation.
    pub(in crate::redis) fn create_settlement(&self, amount: u64) -> ScriptOperation {
        ScriptOperation::Settle(amount, self.encode_undo_token(&self.balances))
    }

    /// Returns the request that removes this admission from the key's queue, if Redis still counts
    /// it as a waiter.
    pub(in crate::redis) fn take_cancellation(&mut self) -> Option<ScriptOperation> {
        let payload = self.payload.take()?;
        Some(ScriptOperation::Cancel(self.encode_undo_token(&payload)))
    }

    /// Returns the bytes that the script's `parse_undo_token` reads, followed by `suffix`.
    fn encode_undo_token(&self, suffix: &[u8]) -> ScriptPayload {
        let scheduled_at = self.time + self.decision.wait / 1000;
        let times = [self.time, scheduled_at].map(|time| (time as f64).to_le_bytes());
        [
            times.as_flattened(),
            self.charge_state.as_flattened(),
            suffix,
        ]
        .concat()
        .into()
    }
}

impl From<Decision> for CallResult {
    fn from(decision: Decision) -> Self {
        Self {
            decision,
            should_retry: false,
            consumed: 0,
            payload: None,
            time: 0,
            balances: Box::default(),
            charge_state: ChargeState::default(),
            fallback_charge: None,
            starts_lockout: false,
            pause_nanos: 0,
        }
    }
}

/// The script's result, from which each request's reply is taken in order.
pub(in crate::redis) struct Replies<'a> {
    time: [u8; 8],
    numbers: &'a [[u8; 8]],
    payloads: &'a [u8],
}

pub(in crate::redis) struct Reply<'a> {
    /// From the lowest bit: the verdict in two bits, [`QUEUE_FLAG`], the denying rule in five bits,
    /// [`LOCKED_OUT_FLAG`], [`CHARGE_STATE_FLAG`], [`PAUSED_FLAG`], and the payload's length.
    code: usize,
    time: [u8; 8],
    wait: u64,
    pause_nanos: u64,
    /// Each rule's balance, as of the end of the key's queue if it has one.
    balances: &'a [[u8; 8]],
    present_balances: &'a [[u8; 8]],
    charge_state: ChargeState,
    payload: &'a [u8],
}

impl<'a> Replies<'a> {
    pub(in crate::redis) fn new(bytes: &'a [u8]) -> Option<Self> {
        let (&time, rest) = bytes.split_first_chunk()?;
        let (&count, rest) = rest.split_first_chunk()?;
        let (numbers, payloads) = rest.split_at_checked(8 * u32::from_le_bytes(count) as usize)?;
        Some(Self {
            time,
            numbers: numbers.as_chunks().0,
            payloads,
        })
    }

    pub(in crate::redis) fn take_reply(&mut self, rule_count: usize) -> Option<Reply<'a>> {
        let &[code, wait, ref balances @ ..] = self.numbers.split_off(..2 + rule_count)? else {
            return None;
        };
        let code = f64::from_le_bytes(code) as usize;
        let present_balances = if code & QUEUE_FLAG != 0 {
            self.numbers.split_off(..rule_count)?
        } else {
            balances
        };
        let wait = (f64::from_le_bytes(wait) as u64).saturating_mul(1000);
        let mut payload = self.payloads.split_off(..code >> PAYLOAD_LENGTH_SHIFT)?;
        let mut pause_nanos = 0;
        if code & PAUSED_FLAG != 0 {
            let bytes = payload.split_off(..8)?.try_into().ok()?;
            pause_nanos = (f64::from_le_bytes(bytes) as u64).saturating_mul(1000);
        }
        let mut charge_state = [self.time, [0; 8], [0; 8]];
        if code & CHARGE_STATE_FLAG != 0 {
            let bytes = payload.split_off(..size_of::<ChargeState>())?;
            charge_state.as_flattened_mut().copy_from_slice(bytes);
        }
        Some(Reply {
            code,
            time: self.time,
            wait,
            pause_nanos,
            balances,
            present_balances,
            charge_state,
            payload,
        })
    }
}

impl Reply<'_> {
    /// Returns what is left under each rule now, with the costs of any queue deducted. Debt reads
    /// as 0.
    pub(in crate::redis) fn iter_balances(&self) -> impl Iterator<Item = u64> {
        self.present_balances
            .iter()
            .map(|&balance| f64::from_le_bytes(balance) as u64)
    }

    /// Returns what a check could take under each rule, which is nothing while the key has a queue.
    fn iter_available(&self) -> impl Iterator<Item = u64> {
        let has_queue = self.code & QUEUE_FLAG != 0;
        self.iter_balances()
            .map(move |balance| if has_queue { 0 } else { balance })
    }

    /// Whether this is a denial after which the key is locked out, by this call or an earlier one.
    pub(in crate::redis) fn is_locked_out(&self) -> bool {
        self.code & LOCKED_OUT_FLAG != 0
    }

    pub(in crate::redis) fn get_balance_bytes(&self) -> Box<[u8]> {
        self.balances.as_flattened().into()
    }

    pub(in crate::redis) fn to_result(
        &self,
        operation: &ScriptOperation,
        rules: &RuleList,
    ) -> CallResult {
        let min_balance = self
            .iter_available()
            .enumerate()
            .min_by_key(|&(_, balance)| balance);
        let (tightest_index, remaining) = min_balance.unwrap_or((0, u64::MAX));
        let denying_index = (self.code % 256 / 8).saturating_sub(1);
        let decision = match self.code % 4 {
            0 => Decision::admitted(remaining, self.wait).with_index(tightest_index),
            2 => Decision::denied(remaining, None).with_index(denying_index),
            _ => Decision::denied(remaining, Some(self.wait)).with_index(denying_index),
        };
        let decision = match denying_index {
            IN_FLIGHT_RULE_INDEX => rules.attribute_to_in_flight(decision),
            // A paused key's plan may have no lock-out.
            LOCKOUT_RULE_INDEX if rules.get_lockout_index().is_none() => Decision {
                remaining: 0,
                ..decision.with_index(0).with_reason(Reason::LockedOut)
            },
            LOCKOUT_RULE_INDEX => rules.attribute_to_lockout(decision),
            _ => rules.to_plan_index(decision),
        };
        // For `TakeUpTo`, the payload is the number of tokens taken.
        let (consumed, payload) = match (operation, self.payload.first_chunk()) {
            (ScriptOperation::TakeUpTo(_), Some(&taken)) => {
                (f64::from_le_bytes(taken) as u64, &[][..])
            }
            _ => (
                if decision.is_allowed() {
                    operation.get_cost()
                } else {
                    0
                },
                self.payload,
            ),
        };
        CallResult {
            decision: decision.with_source(Source::Redis),
            consumed,
            time: f64::from_le_bytes(self.time) as u64,
            balances: if operation.creates_reservation() {
                self.get_balance_bytes()
            } else {
                Box::default()
            },
            charge_state: self.charge_state,
            fallback_charge: None,
            starts_lockout: false,
            pause_nanos: self.pause_nanos,
            should_retry: self.code % 4 == 3,
            payload: (!payload.is_empty()).then(|| payload.into()),
        }
    }
}
