//! The `show` and `reset` subcommands.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use jiff::SignedDuration;
use limitry::Registry;
use serde_json::Value;

use crate::rules_file::{describe_path, read_rules};
use crate::text::escape_unprintable;

#[derive(clap::Args)]
pub struct LimitArguments {
    /// The service's rules file
    file: PathBuf,
    /// A limit in that file
    limit: String,
    /// The key's own rules, if the service gives it custom rules
    #[arg(long)]
    rules: Option<String>,
}

/// Returns the JSON string `value`, escaped for a terminal.
fn format_string(value: &Value) -> String {
    escape_unprintable(value.as_str().unwrap_or_default())
}

/// Formats `seconds`, rounded up to an integer if it is 10 or more.
fn format_duration(seconds: f64) -> String {
    let seconds = if seconds < 10.0 {
        seconds
    } else {
        seconds.ceil()
    };
    format!(
        "{:#}",
        SignedDuration::from_millis((seconds * 1e3).round() as i64)
    )
}

/// Returns the elements of the JSON array `value`, or none if it is not an array.
fn get_elements(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// Prints the balances and the status in `key`, which is one element of the admin response's
/// `keys`. `mode` is the limit's mode.
fn print_key_state(key: &Value, mode: &str, output: &mut impl Write) -> Result<()> {
    let rules = get_elements(&key["rules"]);
    for rule in rules {
        let refill_note = match rule.get("whole_in_seconds").map(Value::as_f64) {
            None | Some(Some(0.0)) => String::new(),
            Some(Some(seconds)) => format!(", full in {}", format_duration(seconds)),
            Some(None) => ", never refills".into(),
        };
        let overrun_note = if rule["used"].as_u64() > rule["limit"].as_u64() {
            format!(", {} used", rule["used"])
        } else {
            String::new()
        };
        writeln!(
            output,
            "  {}: {} left{overrun_note}{refill_note}",
            format_string(&rule["rule"]),
            rule["remaining"]
        )?;
    }
    if rules.is_empty() {
        writeln!(output, "  no rule applies")?;
    }
    if let Some(seconds) = key["locked_out_for_seconds"].as_f64() {
        writeln!(output, "  locked out for {}", format_duration(seconds))?;
    }
    if let Some(list_name) = key["listed"].as_str() {
        writeln!(output, "  listed as {list_name}")?;
    }
    if mode != "enforce" {
        writeln!(output, "  the limit's mode is {mode}")?;
    }
    Ok(())
}

impl LimitArguments {
    fn open_registry(&self) -> Result<Registry> {
        let load_registry = || {
            anyhow::Ok(Registry::open_for_inspection(
                &read_rules(&self.file)?,
                &self.limit,
            )?)
        };
        load_registry().with_context(|| describe_path(&self.file))
    }

    /// Prints the state of `key` under `plan`, or under the limit's default rules if `plan` is empty.
    pub fn show_key(&self, key: &str, plan: &str, output: &mut impl Write) -> Result<()> {
        let rules = self.rules.as_deref().unwrap_or_default();
        let fields = [
            ("limit", &*self.limit),
            ("key", key),
            ("plan", plan),
            ("rules", rules),
        ];
        let query = form_urlencoded::Serializer::new(String::new())
            .extend_pairs(fields)
            .finish();
        let (_status, body) = self.open_registry()?.admin(&query);
        let response: Value = serde_json::from_str(&body)?;
        if let Some(error) = response["error"].as_str() {
            bail!("{error}");
        }
        let backend = if response["place"] == "redis" {
            "Redis"
        } else {
            "the host file"
        };
        let limit_name = format_string(&response["name"]);
        let mode = format_string(&response["mode"]);
        for key in get_elements(&response["keys"]) {
            writeln!(
                output,
                "{} ({}) under {limit_name}, in {backend}",
                format_string(&key["key"]),
                format_string(&key["kind"])
            )?;
            print_key_state(key, &mode, output)?;
        }
        Ok(())
    }

    pub fn reset_all_keys(&self, output: &mut impl Write) -> Result<()> {
        let limit = escape_unprintable(&self.limit);
        match self.open_registry()?.reset_all_keys(&self.limit)? {
            Some(key_count) => writeln!(
                output,
                "every key has been reset under {limit}: {key_count} in all"
            )?,
            None => writeln!(output, "every key has been reset under {limit}")?,
        }
        Ok(())
    }

    /// Resets the key `key_name`, and prints its new state.
    pub fn reset_key(&self, key_name: &str, output: &mut impl Write) -> Result<()> {
        let key = escape_unprintable(key_name);
        let limit = escape_unprintable(&self.limit);
        if self
            .open_registry()?
            .reset_by_name(&self.limit, key_name, self.rules.as_deref())?
        {
            writeln!(output, "{key} has been reset under {limit}")?;
        } else {
            let hint = if key.contains('*') {
                "; KEY names one key, and is not a pattern; --all resets every key"
            } else {
                ""
            };
            writeln!(output, "{key} had no usage under {limit}{hint}")?;
            if self.rules.is_none() {
                writeln!(
                    output,
                    "If the service gives the key custom rules, repeat this with --rules."
                )?;
            }
        }
        self.show_key(key_name, "", output)
    }
}
