//! Rules as the script reads them, and as they are stored beside each key's state.

use std::collections::BTreeMap;

use crate::algorithm::Meter;
use crate::ratio::gcd;
use crate::rule::{ActiveCounter, Algorithm, Calendar, CounterKind, CounterSet, get_counter_keys};
use crate::{Decision, Reason, Rule, RuleUsage};

#[derive(Clone)]
pub(in crate::redis) struct RuleList {
    /// The rate rules, each with its index among all the rules, and its stored form.
    rates: Vec<(usize, Rule, Vec<u8>)>,
    /// The counter of each of the `rates`.
    counters: Vec<ActiveCounter>,
    /// The encoded kinds of the stored counters that none of `counters` may start from, because
    /// this process has had them.
    known_kinds: Vec<u8>,
    pub(in crate::redis) in_flight: Option<(usize, Rule)>,
    lockout: Option<(usize, Rule)>,
    /// Whether each key has a permit set. See `decide/modules/permits.lua`.
    pub(super) has_permit_set: bool,
}

/// Up to this many leases cost a call little, so a limit that allows no more needs no permit sets.
const MAX_PERMITS_WITHOUT_SET: u64 = 64;

impl RuleList {
    /// `rules` are one plan's, and `counters` are those of all of the limit's plans. Only custom
    /// rules can have a counter that is not among those.
    pub(in crate::redis) fn new(
        rules: &[Rule],
        counters: &CounterSet,
        has_permit_set: bool,
    ) -> Self {
        let iter_rules = || rules.iter().copied().enumerate();
        let keys = get_counter_keys(rules);
        let stored = |(index, rule): (usize, Rule)| {
            let has_custom_counter = counters.get(keys[index]).is_none();
            (index, rule, encode_rule(rule, has_custom_counter))
        };
        let rates: Vec<_> = iter_rules()
            .filter(|(_, rule)| rule.is_rate())
            .map(stored)
            .collect();
        let own_counters: Vec<_> = rates
            .iter()
            .map(|&(index, ..)| {
                let key = keys[index];
                counters
                    .get(key)
                    .cloned()
                    .unwrap_or_else(|| ActiveCounter::for_custom_rules(key))
            })
            .collect();
        let is_candidate = |kind: &CounterKind| {
            own_counters.iter().any(|own| {
                own.is_from_first_load
                    && own.key.kind != *kind
                    && own.key.kind.has_same_algorithm(*kind)
            })
        };
        let known_kinds = counters
            .iter_known_kinds()
            .filter(is_candidate)
            .flat_map(encode_counter_kind)
            .collect();
        Self {
            rates,
            counters: own_counters,
            known_kinds,
            in_flight: iter_rules().find(|(_, rule)| rule.is_in_flight()),
            lockout: iter_rules().find(|(_, rule)| rule.is_lockout()),
            has_permit_set,
        }
    }

    /// Returns whether the keys of a limit with those `rules` have permit sets.
    pub(in crate::redis) fn needs_permit_set<'a>(
        rules: impl IntoIterator<Item = &'a Rule>,
    ) -> bool {
        rules
            .into_iter()
            .any(|rule| rule.is_in_flight() && rule.count > MAX_PERMITS_WITHOUT_SET)
    }

    /// Returns the list as the script's `parse_rule_list` reads it.
    pub(super) fn encode(&self, has_permit_set: bool, now: u64) -> Vec<u8> {
        let period_micros =
            |rule: Option<(usize, Rule)>| rule.map_or(0, |(_, rule)| rule.period.div_ceil(1000));
        let max_in_flight = self.in_flight.map_or(0, |(_, rule)| rule.count);
        let header = [
            super::random::generate_random() >> 12,
            max_in_flight,
            period_micros(self.in_flight),
            period_micros(self.lockout),
        ];
        let mut out = header
            .map(|number| (number as f64).to_le_bytes())
            .as_flattened()
            .to_vec();
        let expiring_debt_mask = self.rates.iter().rfold(0_u16, |mask, (_, rule, _)| {
            mask << 1 | u16::from(rule.has_expiring_debt())
        });
        out.extend(expiring_debt_mask.to_le_bytes());
        out.extend([has_permit_set.into(), self.rates.len() as u8]);
        for (_, rule, stored) in &self.rates {
            out.push(stored.len() as u8);
            out.extend(stored);
            if rule.calendar().is_some() {
                encode_zone_offsets(*rule, now, &mut out);
            }
        }
        self.encode_counters(now, &mut out);
        out
    }

    /// Appends the part that the script's `parse_counter_info` reads, which only its general path
    /// calls.
    fn encode_counters(&self, now: u64, out: &mut Vec<u8>) {
        for counter in &self.counters {
            // The activation time is sent as an age, so this machine's clock need not agree with
            // Redis's.
            let age_micros = now.saturating_sub(counter.activated_at) / 1000;
            out.push(counter.key.rank);
            out.extend((age_micros as f64).to_le_bytes());
            out.extend([
                counter.is_from_first_load.into(),
                counter.predecessors.len() as u8,
            ]);
            for predecessor in &counter.predecessors {
                let rule = predecessor.kind.to_rule();
                out.extend(encode_counter_kind(predecessor.kind));
                out.push(predecessor.rank);
                out.extend(get_zone_id(rule).unwrap_or(0).to_le_bytes());
                encode_zone_offsets(rule, now, out);
            }
        }
        out.extend(&self.known_kinds);
    }

    /// Converts the rule index of `decision` from an index among the rate rules to an index among
    /// all the rules.
    pub(in crate::redis) fn to_plan_index(&self, decision: Decision) -> Decision {
        self.rates
            .get(decision.rule_index())
            .map_or(decision, |rate| decision.with_index(rate.0))
    }

    pub(in crate::redis) fn attribute_to_in_flight(&self, denial: Decision) -> Decision {
        // The script reports `u64::MAX` if there is no rate rule.
        let remaining = if self.rates.is_empty() {
            0
        } else {
            denial.remaining
        };
        attribute_denial(self.in_flight, Reason::InFlight, remaining, denial)
    }

    /// Returns `denial` as one by the lock-out, or unchanged if there is no lock-out rule.
    pub(in crate::redis) fn attribute_to_lockout(&self, denial: Decision) -> Decision {
        attribute_denial(self.lockout, Reason::LockedOut, 0, denial)
    }

    /// Parses the `payload` of a `GetUsage` reply at Redis's time `now`, in nanoseconds. The payload
    /// has a number for the lock-out, one for the permits, and three for each rate rule.
    pub(in crate::redis) fn parse_usage(&self, payload: &[u8], now: u64) -> Option<Vec<RuleUsage>> {
        let mut numbers = payload
            .as_chunks()
            .0
            .iter()
            .map(|&bytes| f64::from_le_bytes(bytes));
        let to_nanos = |micros: f64| (micros as u64).saturating_mul(1000);
        let lockout_nanos = to_nanos(numbers.next()?);
        let permit_count = numbers.next()? as u64;
        let mut by_index = BTreeMap::new();
        if let Some((index, rule)) = self.lockout {
            by_index.insert(index, RuleUsage::for_lockout(rule, lockout_nanos));
        }
        if let Some((index, rule)) = self.in_flight {
            by_index.insert(index, RuleUsage::for_in_flight(rule, permit_count));
        }
        for &(index, rule, _) in &self.rates {
            let used = numbers.next()? as u64;
            let remaining = rule.size().saturating_sub(numbers.next()? as u64);
            let micros_until_full = numbers.next()?;
            let nanos_until_full = micros_until_full
                .is_finite()
                .then(|| to_nanos(micros_until_full));
            let get_meter = || Some((Meter::new(rule, now), now));
            by_index.insert(
                index,
                RuleUsage::for_rate(rule, used, remaining, nanos_until_full, get_meter),
            );
        }
        Some(by_index.into_values().collect())
    }

    pub(in crate::redis) fn get_lockout_index(&self) -> Option<usize> {
        self.lockout.map(|(index, _)| index)
    }
}

/// Returns `denial` with the index of `rule`, `reason` and `remaining`, or unchanged if there is no
/// such rule.
fn attribute_denial(
    rule: Option<(usize, Rule)>,
    reason: Reason,
    remaining: u64,
    denial: Decision,
) -> Decision {
    match rule {
        Some((index, _)) => Decision {
            remaining,
            ..denial
        }
        .with_index(index)
        .with_reason(reason),
        None => denial,
    }
}

/// Returns the script's number for the algorithm, and a window's offset or slice count.
fn get_algorithm_fields(rule: Rule) -> (u64, Option<u64>) {
    match rule.algorithm {
        Algorithm::LeakyBucket { .. } => (1, None),
        Algorithm::FixedWindow { .. } => (2, Some((rule.lead_minutes() + 1440) as u64)),
        Algorithm::SlidingWindow { slices } => (3, Some(slices)),
        _ => (0, None),
    }
}

/// Returns a checksum of a calendar window's zone or offset, or `None` for any other rule.
fn get_zone_id(rule: Rule) -> Option<u16> {
    let zone_name = rule.calendar()?.zone_name();
    let zone = zone_name.map_or_else(|| rule.lead_minutes().to_string(), String::from);
    Some(crc16::State::<crc16::XMODEM>::calculate(zone.as_bytes()))
}

/// Appends a length and the UTC offsets of the zone of `rule` around `now`. The length is 0 if it
/// has no calendar.
fn encode_zone_offsets(rule: Rule, now: u64, out: &mut Vec<u8>) {
    let offsets = rule
        .calendar()
        .into_iter()
        .flat_map(|calendar| calendar.iter_offsets_around(now));
    let seconds = offsets.flat_map(<[i64; 2]>::from);
    let bytes: Vec<_> = seconds
        .flat_map(|time| (time as f64 * 1e6).to_le_bytes())
        .collect();
    out.extend((bytes.len() as u16).to_le_bytes());
    out.extend(bytes);
}

/// Returns the 17 bytes that the script's `set_counter_kind` computes for a stored rule of this
/// `kind`.
fn encode_counter_kind(kind: CounterKind) -> Vec<u8> {
    let rule = kind.to_rule();
    let (algorithm, option) = get_algorithm_fields(rule);
    let months = rule
        .calendar()
        .map_or(0, |calendar| calendar.months as u16 + 1);
    let mut out = vec![algorithm as u8];
    out.extend((rule.period as f64).to_le_bytes());
    for field in [
        option.unwrap_or(0) as u16,
        get_zone_id(rule).unwrap_or(0),
        months,
        get_phase_number(rule),
    ] {
        out.extend(field.to_le_bytes());
    }
    out
}

fn get_phase_number(rule: Rule) -> u16 {
    rule.calendar().map_or(0, Calendar::get_phase_number)
}

/// Returns the stored form of `rule`: its [fields](iter_rule_fields), then any anchor's phase as the
/// eighth, and as the ninth, 1 if only custom rules use its counter. Fields that a rule lacks are
/// nil, or omitted at the end.
fn encode_rule(rule: Rule, has_custom_counter: bool) -> Vec<u8> {
    const MESSAGE_PACK_NIL: u8 = 0xc0;
    let mut out: Vec<u8> = iter_rule_fields(rule)
        .flat_map(encode_message_pack)
        .collect();
    let phase_number = get_phase_number(rule);
    if has_custom_counter && rule.calendar().is_none() {
        out.extend([MESSAGE_PACK_NIL; 2]);
    }
    if has_custom_counter || phase_number != 0 {
        out.extend(encode_message_pack(phase_number.into()));
    }
    if has_custom_counter {
        out.extend(encode_message_pack(1));
    }
    out
}

/// Returns the stored fields of `rule`: the algorithm, a number of tokens or ticks, the
/// microseconds that those take, the size and an option. A calendar rule also has a zone ID, and
/// the months in a window. A reader that stops before those two sees windows of one length.
fn iter_rule_fields(rule: Rule) -> impl Iterator<Item = u64> {
    let (kind, option) = get_algorithm_fields(rule);
    let steps = match rule.algorithm {
        Algorithm::FixedWindow { .. } => 1,
        Algorithm::SlidingWindow { slices } => slices,
        _ => rule.count,
    };
    // Lowest terms keep the script's products within what a double holds exactly.
    let divisor = gcd(steps * 1000, rule.period);
    let by_calendar = get_zone_id(rule)
        .zip(rule.calendar())
        .map(|(zone_id, calendar)| [zone_id.into(), calendar.months as u64]);
    [
        kind,
        steps * 1000 / divisor,
        rule.period / divisor,
        rule.size(),
        option.unwrap_or(divisor),
    ]
    .into_iter()
    .chain(by_calendar.into_iter().flatten())
}

/// Encodes `number` in MessagePack, which the script can read with one call.
fn encode_message_pack(number: u64) -> impl Iterator<Item = u8> {
    let (tag, len) = match number {
        ..0x80 => (None, 1),
        0x80..0x1_0000 => (Some(0xcd), 2),
        0x1_0000..0x1_0000_0000 => (Some(0xce), 4),
        _ => (Some(0xcf), 8),
    };
    tag.into_iter()
        .chain(number.to_be_bytes().into_iter().skip(8 - len))
}
