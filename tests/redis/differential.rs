//! Compares the process, the host file and Redis with the exact reference, over seeded sequences of
//! calls and reloads. The sequences with odd seeds have custom rules too.
//!
//! `LIMITRY_TEST_SEEDS` sets the seeds, as in `0..5000`. A failure prints its sequence.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;
use limitry::{Limit, LimitPermit, ManualClock, Operation, Registry, Reservation, Rule, Verdict};

use crate::random_plans::{CUSTOMER_NAMES, KEYS, LimitConfig, PLAN_NAMES, TIME_STEP, choose};
use crate::server::Server;
use crate::support::counters::{Algorithm, Assignment, KeyState, Outcome, Plan, ReservationId};

const DEFAULT_SEEDS: Range<u64> = 0..100;
const STEP_COUNT: usize = 200;
const START_TIME: Duration = Duration::from_secs(20_000 * 86_400);

#[test]
fn the_process_matches_the_reference() {
    run_sequences(|_| String::new());
}

#[test]
fn the_host_file_matches_the_reference() {
    let directory = tempfile::tempdir_in("/dev/shm").unwrap();
    run_sequences(|seed| {
        let path = directory.path().join("limits");
        if seed > get_seeds().start {
            std::fs::remove_file(&path).unwrap();
        }
        format!("[host]\npath = {path:?}\nmax_keys = 4000\n")
    });
}

#[test]
fn redis_matches_the_reference() {
    let server = Server::start(&[]);
    run_sequences(|_| format!("[redis]\nurl = '{}'\ndeadline = '10s'\n", server.url()));
}

fn get_seeds() -> Range<u64> {
    let Ok(text) = std::env::var("LIMITRY_TEST_SEEDS") else {
        return DEFAULT_SEEDS;
    };
    let (start, end) = text
        .split_once("..")
        .expect("LIMITRY_TEST_SEEDS is a range such as 0..9");
    start.parse().unwrap()..end.parse().unwrap()
}

/// `create_backend_section` returns the part of the rules file that selects the backend for a seed.
fn run_sequences(create_backend_section: impl Fn(u64) -> String) {
    let mut skipped_count = 0;
    for seed in get_seeds() {
        let mut rng = Rng::with_seed(seed);
        let clock = ManualClock::new();
        clock.set(START_TIME);
        let config = LimitConfig::generate(&mut rng);
        let backend_section = create_backend_section(seed);
        let limit_name = format!("seed{seed}");
        let rules = config.format(&limit_name);
        let registry =
            Registry::with_clock_and_backends(backend_section.clone() + &rules, &clock).unwrap();
        let limit = registry.limit(&limit_name);
        let assignment = Assignment::default()
            .reload(&config.get_all_plans())
            .unwrap();
        let mut key_state = KeyState::default();
        key_state.reload(&assignment);
        key_state.advance(START_TIME.as_nanos() as i128);
        let custom_handles = [const { OnceCell::new() }; STEP_COUNT];
        let mut sequence = Sequence {
            has_custom_rules: seed % 2 == 1,
            custom_handles: &custom_handles,
            customer_limits: BTreeMap::new(),
            custom_plans: Vec::new(),
            rng,
            clock,
            registry,
            limit: &limit,
            limit_name,
            backend_section,
            config,
            assignment,
            key_states: KEYS.map(|_| key_state.clone()),
            reservations: Vec::new(),
            permits: Vec::new(),
            history: vec![rules],
            skipped_count: 0,
        };
        for _ in 0..STEP_COUNT {
            sequence.run_step();
        }
        skipped_count += sequence.skipped_count;
    }
    let step_count = get_seeds().count() * STEP_COUNT;
    assert!(
        skipped_count * 10 <= step_count,
        "{skipped_count} of {step_count} steps were skipped"
    );
}

/// The key and the plan of a call.
#[derive(Clone, Copy)]
struct Caller {
    key_index: usize,
    plan_name: &'static str,
}

struct OpenReservation {
    caller: Caller,
    cost: u64,
    id: ReservationId,
    reservation: Reservation,
}

/// One limit in a backend and in the reference.
struct Sequence<'a> {
    rng: Rng,
    clock: ManualClock,
    registry: Registry,
    limit: &'a Limit,
    has_custom_rules: bool,
    /// The storage for each handle with custom rules, which permits borrow.
    custom_handles: &'a [OnceCell<Limit>],
    customer_limits: BTreeMap<&'static str, &'a Limit>,
    /// All the custom rules so far.
    custom_plans: Vec<Plan>,
    limit_name: String,
    backend_section: String,
    config: LimitConfig,
    assignment: Assignment,
    key_states: [KeyState; KEYS.len()],
    reservations: Vec<OpenReservation>,
    permits: Vec<(Caller, LimitPermit<'a>)>,
    history: Vec<String>,
    /// Steps that were not run because backends may round them, or need not agree on them.
    skipped_count: usize,
}

impl<'a> Sequence<'a> {
    fn run_step(&mut self) {
        // Most calls are for one key, so that its state gets complex.
        let key_index = usize::from(self.rng.u8(..5) == 0);
        let caller = Caller {
            key_index,
            plan_name: self.choose_plan_name(),
        };
        let cost = choose(&mut self.rng, &[0, 1, 1, 1, 2, 2, 3, 4, 5, 8, 12, 19]);
        let has_lockout = self.key_states[key_index].is_locked_out();
        match self.rng.u8(..100) {
            // A lock-out would otherwise seldom last until a settlement.
            60.. if has_lockout && self.rng.bool() => self.settle(),
            0..5 if self.has_custom_rules => self.change_custom_rules(),
            0..16 => self.advance_clock(),
            16..22 => self.reload(),
            22..36 => self.settle(),
            36..40 => self.release_permit(),
            _ if !self.key_states[key_index].is_exact(self.get_plan(caller)) => {
                self.skipped_count += 1;
            }
            40..52 => self.run_operation(caller, Operation::Check(cost)),
            52..56 => self.run_operation(caller, Operation::Peek(cost)),
            56..62 => self.run_operation(caller, Operation::TakeUpTo(2 * cost)),
            62..66 => self.run_operation(caller, Operation::Charge(cost)),
            66..70 => self.run_operation(caller, Operation::Refund(cost)),
            70..73 => self.run_operation(caller, Operation::Reset),
            73..79 => self.enter(caller, cost),
            79..82 => self.queue_and_cancel(caller),
            _ => self.reserve(caller, cost.max(1)),
        }
        // This also waits until Redis has had any settlement, before the clock moves.
        let observer = Caller {
            key_index,
            plan_name: self.choose_plan_name(),
        };
        self.observe(observer);
    }

    fn choose_plan_name(&mut self) -> &'static str {
        if self.has_custom_rules && self.rng.bool() {
            choose(&mut self.rng, &CUSTOMER_NAMES)
        } else {
            choose(&mut self.rng, &PLAN_NAMES)
        }
    }

    fn change_custom_rules(&mut self) {
        let name = choose(&mut self.rng, &CUSTOMER_NAMES);
        let plan = self.config.generate_custom_plan(name, &mut self.rng);
        if !self.assignment.is_specified_for(&plan) || self.assignment.has_removed_counter(&plan) {
            self.skipped_count += 1;
            return;
        }
        let text = plan.format_rules().join("; ");
        let limit = self
            .limit
            .with_rules(&Rule::parse_list(&text).unwrap())
            .unwrap();
        let limit = self.custom_handles[self.custom_plans.len()].get_or_init(|| limit);
        self.customer_limits.insert(name, limit);
        self.config.set_custom_plan(name, plan.clone());
        self.custom_plans.push(plan);
        self.history.push(format!("{name}: {text}"));
    }

    fn get_plan(&self, caller: Caller) -> &Plan {
        self.config
            .get_plan(KEYS[caller.key_index], caller.plan_name)
    }

    /// Returns the backend's limit and key, and the reference's plan and state, for a call.
    fn resolve(&mut self, caller: Caller) -> (&'a Limit, &'static str, &Plan, &mut KeyState) {
        let key = KEYS[caller.key_index];
        let plan = self.config.get_plan(key, caller.plan_name);
        let custom_limit = self.customer_limits.get(caller.plan_name).copied();
        (
            custom_limit.unwrap_or_else(|| self.limit.plan(caller.plan_name)),
            key,
            plan,
            &mut self.key_states[caller.key_index],
        )
    }

    fn record(&mut self, caller: Caller, event: String) {
        self.history.push(format!(
            "{} {:?}: {event}",
            KEYS[caller.key_index], caller.plan_name
        ));
    }

    #[track_caller]
    fn assert_matches<T: PartialEq + std::fmt::Debug>(
        &mut self,
        caller: Caller,
        call: String,
        actual: T,
        expected: T,
    ) {
        self.record(caller, format!("{call} -> {actual:?}"));
        assert!(
            actual == expected,
            "{}\nexpected {expected:?}",
            self.history.join("\n")
        );
    }

    /// Compares a peek and the usage, if they are exact.
    fn observe(&mut self, caller: Caller) {
        let cost = self.rng.u64(..4);
        let (limit, key, plan, state) = self.resolve(caller);
        let actual = Outcome::from(limit.peek_n(key, cost));
        if state.is_exact(plan) {
            let expected = state.peek(plan, cost);
            let expected_usage = state.get_usage(plan);
            let usage = limit.usage(key).unwrap().into_iter();
            let usage = usage
                .map(|usage| [usage.limit, usage.used, usage.remaining])
                .collect();
            self.assert_matches(caller, format!("Peek({cost})"), actual, expected);
            self.assert_matches(caller, "Usage".into(), usage, expected_usage);
        }
    }

    fn advance_clock(&mut self) {
        let max_steps = choose(&mut self.rng, &[2, 8, 32, 32, 128, 512]);
        let duration = Duration::from_nanos((TIME_STEP * self.rng.i128(1..=max_steps)) as u64);
        self.clock.advance(duration);
        for state in &mut self.key_states {
            state.advance(self.clock.now().as_nanos() as i128);
        }
        self.history
            .push(format!("advance {duration:?} to {:?}", self.clock.now()));
    }

    fn reload(&mut self) {
        let mut config = self.config.clone();
        config.edit(&mut self.rng);
        let is_specified = |next: &Assignment| {
            self.custom_plans
                .iter()
                .all(|plan| next.is_specified_for(plan))
        };
        let Some(assignment) = self
            .assignment
            .reload(&config.get_all_plans())
            .filter(is_specified)
        else {
            self.skipped_count += 1;
            return;
        };
        let rules = config.format(&self.limit_name);
        self.registry
            .reload(self.backend_section.clone() + &rules)
            .unwrap();
        for state in &mut self.key_states {
            state.reload(&assignment);
        }
        self.config = config;
        self.assignment = assignment;
        self.history.push(rules);
    }

    fn run_operation(&mut self, caller: Caller, operation: Operation) {
        let (limit, key, plan, state) = self.resolve(caller);
        let mut refunded = state.clone();
        if let Operation::Refund(amount) = operation {
            refunded.refund(plan, amount);
        }
        if !refunded.is_exact(plan) {
            self.skipped_count += 1;
            return;
        }
        let expected = match operation {
            Operation::Check(cost) => (0, state.check(plan, cost)),
            Operation::Peek(cost) => (0, state.peek(plan, cost)),
            Operation::TakeUpTo(max_cost) => state.take_up_to(plan, max_cost),
            Operation::Charge(amount) => (0, state.charge(plan, amount)),
            Operation::Refund(amount) => (0, state.refund(plan, amount)),
            Operation::Reset => (0, state.reset(plan)),
            other => unreachable!("{other:?} has its own step"),
        };
        let (granted, decision) = match operation {
            Operation::TakeUpTo(max_cost) => limit.take_up_to(key, max_cost),
            Operation::Check(cost) => (0, limit.check_n(key, cost)),
            _ => (0, limit.start(key, operation).finish()),
        };
        self.assert_matches(
            caller,
            format!("{operation:?}"),
            (granted, decision.into()),
            expected,
        );
    }

    fn enter(&mut self, caller: Caller, cost: u64) {
        let (limit, key, plan, state) = self.resolve(caller);
        // `enter` would sleep through a leaky bucket's delay.
        if state.peek(plan, cost).verdict == Verdict::Delay {
            return self.run_operation(caller, Operation::Check(cost));
        }
        let expected = state.enter(plan, cost);
        let is_counted = plan.max_in_flight.is_some();
        let decision = match limit.enter(key, cost) {
            Ok(permit) if is_counted => self.permits.push_mut((caller, permit)).1.decision(),
            Ok(permit) => permit.decision(),
            Err(denial) => denial,
        };
        self.assert_matches(caller, format!("Enter({cost})"), decision.into(), expected);
    }

    fn release_permit(&mut self) {
        if self.permits.is_empty() {
            return;
        }
        let (caller, permit) = self
            .permits
            .swap_remove(self.rng.usize(..self.permits.len()));
        drop(permit);
        self.key_states[caller.key_index].release_permit();
        self.record(caller, "release a permit".into());
        self.observe(caller);
    }

    fn reserve(&mut self, caller: Caller, cost: u64) {
        let (limit, key, plan, state) = self.resolve(caller);
        let (expected, id) = state.reserve(plan, cost);
        let reservation = limit.reserve(key, cost, Duration::ZERO);
        let call = format!("Reserve({cost}) as {id:?}");
        self.assert_matches(caller, call, reservation.decision().into(), expected);
        if let Some(id) = id {
            self.reservations.push(OpenReservation {
                caller,
                cost,
                id,
                reservation,
            });
        }
    }

    fn settle(&mut self) {
        if self.reservations.is_empty() {
            return;
        }
        // Recent reservations are the most likely to be returnable.
        let candidate_count = choose(&mut self.rng, &[1, 3, usize::MAX]);
        let index = self.rng.usize(
            self.reservations.len().saturating_sub(candidate_count)..self.reservations.len(),
        );
        let OpenReservation {
            caller, cost, id, ..
        } = self.reservations[index];
        let actual_cost = if self.rng.bool() {
            self.rng.u64(..=cost + 2)
        } else {
            0
        };
        let (limit, _, plan, state) = self.resolve(caller);
        let mut settled = state.clone();
        settled.settle(plan, id, actual_cost);
        if !state.is_settlement_specified(plan, id) || !settled.is_exact(plan) {
            self.skipped_count += 1;
            return;
        }
        *state = settled;
        let reservation = self.reservations.remove(index).reservation;
        if actual_cost == 0 {
            limit.cancel(reservation);
        } else {
            limit.settle(reservation, actual_cost);
        }
        self.record(caller, format!("settle {id} at {actual_cost}"));
        self.observe(caller);
    }

    /// Every backend queues reservations under one rule that is not a sliding window, and refunds
    /// them newest first.
    fn queue_and_cancel(&mut self, caller: Caller) {
        let plan = self.get_plan(caller);
        let (&[rule], None, None) = (&plan.rates[..], plan.max_in_flight, plan.lockout_duration)
        else {
            return;
        };
        if matches!(rule.algorithm, Algorithm::SlidingWindow { .. }) {
            return;
        }
        let costs: Vec<_> = (0..self.rng.u8(1..5))
            .map(|_| self.rng.u64(1..=rule.size))
            .collect();
        let (limit, key, plan, state) = self.resolve(caller);
        // Backends need not agree on whether these cancellations end a lock-out that another plan
        // has started.
        if state.is_locked_out() {
            self.skipped_count += 1;
            return;
        }
        let expected = state.queue_and_cancel(plan, &costs);
        let max_wait = Duration::from_secs(86_400);
        let reservations: Vec<_> = costs
            .iter()
            .map(|&cost| limit.reserve(key, cost, max_wait))
            .collect();
        let actual = reservations
            .iter()
            .map(|queued| queued.decision().into())
            .collect();
        for reservation in reservations.into_iter().rev() {
            limit.cancel(reservation);
        }
        self.assert_matches(
            caller,
            format!("queue and cancel {costs:?}"),
            actual,
            expected,
        );
        self.observe(caller);
    }
}
