//! A `[guard.NAME]` section.

use std::time::Duration;

use super::node::{ConfigError, Node, read_field};
use crate::{BreakerSettings, GuardSettings};

pub(super) fn read_section(section: Node<'_>) -> Result<GuardSettings, ConfigError> {
    let fields = section.read_fields([
        "timeout",
        "max_concurrent",
        "queue",
        "max_fallbacks",
        "max_retries",
        "window",
        "min_calls",
        "error_percent",
        "slow_call",
        "slow_percent",
        "open_time",
        "probes",
        "force_open",
        "force_closed",
    ])?;
    let get_field = |name: &str| fields.into_iter().flatten().find(|node| node.name == name);
    let read_count = |node: Node<'_>| node.read_integer(0..=u32::MAX);
    let read_percent = |node: Node<'_>| node.read_integer(BreakerSettings::PERCENT);
    let read_duration_at_least =
        |min| move |node: Node<'_>| node.read_duration(min..=Duration::MAX);
    let mut settings = GuardSettings::default();
    read_field(
        &mut settings.timeout,
        get_field("timeout"),
        Node::read_duration_or_off,
    )?;
    if let Some(node) = get_field("max_concurrent") {
        match node.read_integer_or_auto(1..=u32::MAX)? {
            Some(count) => settings.max_concurrent = count,
            None => settings.auto_concurrency = true,
        }
    }
    read_field(
        &mut settings.max_retries,
        get_field("max_retries"),
        |node| node.read_integer(GuardSettings::RETRIES),
    )?;
    read_field(&mut settings.queue, get_field("queue"), read_count)?;
    read_field(
        &mut settings.max_fallbacks,
        get_field("max_fallbacks"),
        read_count,
    )?;
    let breaker = &mut settings.breaker;
    read_field(
        &mut breaker.window,
        get_field("window"),
        read_duration_at_least(BreakerSettings::MIN_WINDOW),
    )?;
    read_field(&mut breaker.min_calls, get_field("min_calls"), read_count)?;
    read_field(
        &mut breaker.error_percent,
        get_field("error_percent"),
        read_percent,
    )?;
    read_field(
        &mut breaker.slow_call,
        get_field("slow_call"),
        Node::read_duration_or_off,
    )?;
    read_field(
        &mut breaker.slow_percent,
        get_field("slow_percent"),
        read_percent,
    )?;
    read_field(
        &mut breaker.open_time,
        get_field("open_time"),
        read_duration_at_least(BreakerSettings::MIN_OPEN_TIME),
    )?;
    read_field(&mut breaker.probes, get_field("probes"), |node| {
        node.read_integer(BreakerSettings::PROBES)
    })?;
    read_field(
        &mut breaker.force_open,
        get_field("force_open"),
        Node::read_bool,
    )?;
    read_field(
        &mut breaker.force_closed,
        get_field("force_closed"),
        Node::read_bool,
    )?;
    settings
        .validate()
        .map_err(|error| section.create_unnamed_error(error))?;
    Ok(settings)
}
