//! Encodes the arguments of the decision script.

use std::borrow::Cow;

use redis::Cmd;

use super::key;
use super::operation::ScriptOperation;
use super::rules::RuleList;
use super::source::DECIDE;
use crate::rule::CounterSet;

/// With charges up to this size, a double still counts every token exactly.
const MAX_CHARGE: u64 = 1 << 52;

/// The operation codes of `decide/layout.lua`.
#[derive(Clone, Copy)]
enum Opcode {
    Check = 0,
    Peek = 1,
    Wait = 2,
    Refund = 3,
    Reset = 4,
    Charge = 5,
    Cancel = 6,
    Start = 7,
    Undo = 8,
    Evaluate = 9,
    Claim = 10,
    Take = 11,
    Enter = 12,
    Renew = 13,
    Release = 14,
    GetUsage = 15,
    Acquire = 16,
    Sync = 17,
    SettleSynced = 18,
    ExtendPause = 19,
}

/// The arguments of one call of [`DECIDE`].
#[derive(Default)]
pub(in crate::redis) struct Batch<'a> {
    keys: Vec<Cow<'a, [u8]>>,
    may_use_permit_sets: bool,
    has_permit_sets: bool,
    requests: Vec<u8>,
    /// The script's arguments from `ARGV[3]` on.
    arguments: Vec<Vec<u8>>,
    rule_lists: Vec<(&'a RuleList, u16)>,
    /// The `ARGV` index of the last key's rule list, until that key's first request is added. Then
    /// 0.
    pending_list_index: u16,
}

impl<'a> Batch<'a> {
    /// Without `may_use_permit_sets`, every lease is kept in its key's value.
    pub(in crate::redis) fn new(may_use_permit_sets: bool) -> Self {
        Self {
            may_use_permit_sets,
            ..Self::default()
        }
    }

    /// Begins the requests for `key`. The key may already be in the batch only if it was added for
    /// [`add_evaluation`](Self::add_evaluation).
    pub(in crate::redis) fn add_key(&mut self, key: &'a [u8], rules: &'a RuleList, now: u64) {
        self.keys.push(key.into());
        let has_permit_set = rules.has_permit_set && self.may_use_permit_sets;
        if has_permit_set {
            self.keys.push(key::get_permit_set_key(key).into());
            self.has_permit_sets = true;
        }
        let known_list = self
            .rule_lists
            .iter()
            .find(|(list, _)| std::ptr::eq(*list, rules));
        self.pending_list_index = known_list.map(|&(_, index)| index).unwrap_or_else(|| {
            let index = self.add_argument(rules.encode(has_permit_set, now));
            self.rule_lists.push((rules, index));
            index
        });
    }

    /// Appends `bytes` to the script's arguments, and returns their `ARGV` index.
    fn add_argument(&mut self, bytes: Vec<u8>) -> u16 {
        self.arguments.push(bytes);
        self.arguments.len() as u16 + 2
    }

    /// Adds `operation`, which is sent at `now`. For [`ScriptOperation::Sync`], `lockout_nanos` is
    /// what is left of the fallback's lock-out.
    pub(in crate::redis) fn add_operation(
        &mut self,
        operation: &ScriptOperation,
        now: u64,
        lockout_nanos: u64,
    ) {
        let get_age_micros = |time: u64| (now.saturating_sub(time) / 1000).cast_signed();
        match *operation {
            ScriptOperation::Check(cost) => self.add_request(Opcode::Check, cost, 0),
            ScriptOperation::Admit(cost) => self.add_request(Opcode::Check, cost, 1),
            ScriptOperation::Enter { cost, lease } => {
                self.add_request(Opcode::Enter, cost, lease.cast_signed())
            }
            ScriptOperation::Acquire { lease } => {
                self.add_request(Opcode::Acquire, 0, lease.cast_signed())
            }
            ScriptOperation::Renew(lease) => {
                self.add_request(Opcode::Renew, 0, lease.cast_signed())
            }
            ScriptOperation::Release(lease) => {
                self.add_request(Opcode::Release, 0, lease.cast_signed())
            }
            ScriptOperation::Peek(cost) => self.add_request(Opcode::Peek, cost, 0),
            ScriptOperation::GetUsage => self.add_request(Opcode::GetUsage, 0, 0),
            ScriptOperation::Claim(cost) => self.add_request(Opcode::Claim, cost, 1),
            ScriptOperation::TakeUpTo(max_cost) => self.add_request(Opcode::Take, max_cost, 0),
            ScriptOperation::Overrun {
                amount,
                expired_mask,
            } => self.add_request(
                Opcode::Charge,
                amount.min(MAX_CHARGE),
                i64::from(expired_mask) << 8,
            ),
            ScriptOperation::Charge(amount) => {
                self.add_request(Opcode::Charge, amount.min(MAX_CHARGE), 0)
            }
            ScriptOperation::Wait { cost, max_wait }
            | ScriptOperation::Reserve { cost, max_wait } => {
                self.add_request(Opcode::Wait, cost, (max_wait / 1000).cast_signed())
            }
            ScriptOperation::Refund(amount) => self.add_request(Opcode::Refund, amount, 0),
            ScriptOperation::Reset => self.add_request(Opcode::Reset, 0, 0),
            ScriptOperation::SyncReset { made_at } => {
                self.add_request(Opcode::Reset, 0, get_age_micros(made_at))
            }
            ScriptOperation::Pause(pause) | ScriptOperation::SyncPause(pause) => self.add_request(
                Opcode::ExtendPause,
                pause.ends_at.saturating_sub(now).div_ceil(1000),
                get_age_micros(pause.made_at),
            ),
            ScriptOperation::Sync(_) => {
                self.add_request(Opcode::Sync, lockout_nanos.div_ceil(1000), 0)
            }
            ScriptOperation::SettleSynced(ref settlement, ref sync) => self
                .add_request_with_payload(
                    Opcode::SettleSynced,
                    settlement.amount,
                    &settlement.encode(sync, now),
                ),
            ScriptOperation::SyncRefund { amount, made_at } => {
                self.add_request(Opcode::Refund, amount, get_age_micros(made_at))
            }
            ScriptOperation::Cancel(ref payload) => {
                self.add_request_with_payload(Opcode::Cancel, 0, payload)
            }
            ScriptOperation::Start(ref payload) => {
                self.add_request_with_payload(Opcode::Start, 0, payload)
            }
            ScriptOperation::Undo(cost, ref payload)
            | ScriptOperation::Settle(cost, ref payload) => {
                self.add_request_with_payload(Opcode::Undo, cost, payload)
            }
        }
    }

    /// Adds a check of whether a claim of `cost` would be admitted, before any claim of its group
    /// is consumed. The check has no reply.
    pub(in crate::redis) fn add_evaluation(&mut self, cost: u64, is_first: bool) {
        self.add_request(Opcode::Evaluate, cost, is_first.into());
    }

    fn add_request_with_payload(&mut self, opcode: Opcode, amount: u64, payload: &[u8]) {
        let index = self.add_argument(payload.to_vec());
        self.add_request(opcode, amount, index.into());
    }

    /// Charges `amount` under one rule, but only up to its capacity unless `may_leave_debt` is set.
    /// The charge has no reply.
    pub(in crate::redis) fn add_charge(
        &mut self,
        rule_index: usize,
        amount: u64,
        may_leave_debt: bool,
    ) {
        let sign = if may_leave_debt { 1 } else { -1 };
        self.add_request(Opcode::Charge, amount, (rule_index as i64 + 1) * sign);
    }

    fn add_request(&mut self, opcode: Opcode, amount: u64, argument: i64) {
        self.requests.push(opcode as u8);
        self.requests
            .extend(std::mem::take(&mut self.pending_list_index).to_le_bytes());
        self.requests.extend((amount as f64).to_le_bytes());
        self.requests.extend((argument as f64).to_le_bytes());
    }

    /// `manual_time` replaces Redis's clock. With a `log_entry`, which is a call log's key and a
    /// number, the call is recorded there.
    pub(in crate::redis) fn to_command(
        &self,
        is_cached: bool,
        manual_time: Option<u64>,
        log_entry: Option<(&[u8], u64)>,
    ) -> Cmd {
        let time = manual_time
            .map(|time| (time / 1000).to_string())
            .unwrap_or_default();
        let (log_key, call_number) = log_entry.unzip();
        let call_number = (call_number.unwrap_or(0) as f64).to_le_bytes();
        let mut command = DECIDE.create_command(is_cached);
        command.arg(self.keys.len() + usize::from(log_key.is_some()));
        for key in self.keys.iter().map(|key| &**key).chain(log_key) {
            command.arg(key);
        }
        command.arg(
            [
                &[self.has_permit_sets.into()][..],
                &call_number,
                &self.requests,
            ]
            .concat(),
        );
        command.arg(time).arg(&self.arguments);
        command
    }

    /// Returns a call that only loads the script, on the server that has `key`.
    pub(in crate::redis) fn create_load_command(key: &'a [u8]) -> Cmd {
        Self {
            keys: vec![key.into()],
            ..Self::default()
        }
        .to_command(false, None, None)
    }

    /// Returns a call that loads the script and makes a real decision on `key`, which expires
    /// within two seconds.
    pub(in crate::redis) fn create_trial(key: &[u8]) -> Cmd {
        let rules = ["token-bucket 3/s".parse().expect("the rule is valid")];
        let counters = CounterSet::default().reload(&[rules.into()], 0);
        let rule_list = RuleList::new(&rules, &counters, false);
        let mut batch = Batch::default();
        batch.add_key(key, &rule_list, 0);
        batch.add_operation(&ScriptOperation::Check(1), 0, 0);
        batch.to_command(false, None, None)
    }
}
