//! The `replay` subcommand: reads every request, sorts them by time, and checks them against a
//! limit on a manual clock.

mod address;
mod fields;
mod formats;
mod input;
mod log;
mod pattern;
mod progress;
mod report;
mod request;
mod sorter;
mod spread;
mod time;

use std::io::Write;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use limitry::{Key, Limit, ManualClock, Mode, Rule};

use crate::rules_file::load_offline_registry;
use progress::create_progress_bar;
use report::Report;
use request::Request;
use sorter::Sorter;
use spread::Spreader;

/// The number of bytes of requests that are sorted in memory at a time.
const RUN_BYTES: usize = 48 << 20;

#[derive(clap::Args)]
#[command(
    override_usage = "limitry replay [OPTIONS] RULE [LOG]...\n       limitry replay [OPTIONS] --rules FILE --limit NAME [LOG]..."
)]
pub struct Options {
    /// A rule such as "token-bucket 2/s burst 5", unless there is --rules, and then the logs. Logs
    /// are from nginx, Apache, HAProxy, Envoy, IIS or AWS, or are JSON lines, CSV or traces. They
    /// may be gzipped. With no log, or "-", reads standard input
    #[arg(value_name = "RULE, LOG", required_unless_present = "rules")]
    arguments: Vec<PathBuf>,
    /// A rules file, instead of RULE. Redis and host files are not opened
    #[arg(long, value_name = "FILE", requires = "limit")]
    rules: Option<PathBuf>,
    /// The name of a limit in the --rules file
    #[arg(long, value_name = "NAME", requires = "rules")]
    limit: Option<String>,
    /// The name of one of the limit's plans
    #[arg(long, value_name = "NAME", requires = "rules")]
    plan: Option<String>,
    #[command(flatten)]
    fields: fields::Options,
    /// How many of the most refused keys to show
    #[arg(long, value_name = "COUNT", default_value_t = 5)]
    top: usize,
}

impl Options {
    /// Returns the limit on `clock`, and whether it has an `in-flight` rule. Removes any `RULE`
    /// from `arguments`, which leaves the log paths.
    fn build_limit(&mut self, clock: &ManualClock) -> Result<(Limit, bool)> {
        let (Some(path), Some(name)) = (&self.rules, &self.limit) else {
            let rules = Rule::parse_list(&self.arguments.remove(0).to_string_lossy())?;
            let limit = Limit::builder("replay", &rules).clock(clock).build()?;
            let has_concurrency_rule = rules
                .iter()
                .any(|rule| rule.to_string().starts_with("in-flight"));
            return Ok((limit, has_concurrency_rule));
        };
        let registry = load_offline_registry(path, clock)?;
        let limit = registry.require_limit(name)?;
        ensure!(
            limit.mode() != Mode::Off,
            "the mode of limit {name:?} is off, which admits every request; use shadow or enforce"
        );
        let query = form_urlencoded::Serializer::new(String::new())
            .append_pair("limit", name)
            .finish();
        let (_status, body) = registry.admin(&query);
        let description = &serde_json::from_str::<serde_json::Value>(&body)?["limits"][0];
        let rules = self
            .plan
            .as_ref()
            .map_or(&description["rules"], |plan| &description["plans"][plan]);
        let plan = self.plan.take().unwrap_or_default();
        ensure!(!rules.is_null(), "limit {name:?} has no plan {plan:?}");
        Ok((
            limit.plan(&plan).clone(),
            rules.to_string().contains("in-flight"),
        ))
    }
}

pub fn run(mut options: Options, output: &mut impl Write) -> Result<()> {
    let clock = ManualClock::new();
    let (limit, has_concurrency_rule) = options.build_limit(&clock)?;
    if options.arguments.is_empty() {
        options.arguments.push("-".into());
    }
    let mut sorter = Sorter::new(RUN_BYTES);
    let logs = input::read_logs(&options.arguments, &options.fields, &mut sorter)?;
    if sorter.request_count == 0
        && let Some(cause) = logs.iter().find_map(log::Log::get_first_cause)
    {
        bail!("no line could be read: {cause}");
    }

    let mut report = Report::new(sorter.time_range_ns);
    let bar = create_progress_bar("Replaying", Some(sorter.request_count))?;
    let mut replayed_count = 0_u64;
    let mut replay_request = |request: Request<'_>| {
        clock.set(Duration::from_nanos(request.time_ns));
        // Parse addresses as the middleware does, so that a limit's ranges apply and an IPv6 client
        // is counted by its prefix.
        let address = address::parse_address(request.key);
        let decision = limit.check_n(
            address.map_or(Key::Bytes(request.key), Key::Address),
            request.cost,
        );
        let needs_normalizing = |_: &IpAddr| {
            (!decision.is_allowed() || decision.would_refuse())
                && request.key.iter().any(|byte| b":[".contains(byte))
        };
        let counted_address = address
            .filter(needs_normalizing)
            .map(|ip| limit.get_counted_address(ip).to_string());
        let key = counted_address
            .as_ref()
            .map_or(request.key, String::as_bytes);
        report.add(Request { key, ..request }, decision);
        replayed_count += 1;
        if replayed_count.is_multiple_of(1 << 16) {
            bar.set_position(replayed_count);
        }
    };
    let mut spreader = Spreader::new();
    sorter.drain(|request| spreader.push(request, &mut replay_request))?;
    spreader.flush(&mut replay_request)?;
    drop(bar);
    report.print(options.top, output)?;
    writeln!(output)?;
    for log in &logs {
        log.print(output)?;
    }
    if has_concurrency_rule {
        writeln!(
            output,
            "Logs do not record when calls end, so no call was counted as in flight."
        )?;
    }
    if let Some(log) = logs.iter().find(|log| log.is_mostly_unreadable()) {
        bail!("over 90% of the lines of {} could not be read", log.name);
    }
    Ok(())
}
