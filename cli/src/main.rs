//! The `limitry` command. docs/command.md is its manual.

mod host;
mod key;
mod replay;
mod rules_file;
mod text;

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use limitry::ManualClock;

use rules_file::load_offline_registry;
use text::escape_unprintable;

/// Validates rules, replays recorded traffic, and inspects the keys of a running service.
#[derive(Parser)]
#[command(name = "limitry", version)]
enum Command {
    /// Validates rules files, without opening Redis or a host file
    Check {
        #[arg(value_name = "FILE", required = true)]
        files: Vec<PathBuf>,
    },
    /// Shows what a rule would have done to recorded requests
    Replay(replay::Options),
    /// Shows one key's balances and any lock-out, in Redis or in the host file
    Show {
        #[command(flatten)]
        limit: key::LimitArguments,
        /// Text, a number or an address. For text that looks like an address, begin with "text:"
        #[arg(allow_hyphen_values = true)]
        key: String,
        /// The plan whose rules apply to the key
        #[arg(long)]
        plan: Option<String>,
    },
    /// Restores a key's full allowance and clears any lock-out, in Redis or in the host file
    Reset {
        #[command(flatten)]
        limit: key::LimitArguments,
        /// Text, a number or an address. For text that looks like an address, begin with "text:"
        #[arg(allow_hyphen_values = true, required_unless_present = "all")]
        key: Option<String>,
        /// Resets every key of the limit
        #[arg(long, conflicts_with_all = ["key", "rules"])]
        all: bool,
    },
    /// Shows how full each region of the host file is
    Status {
        /// The service's rules file
        file: PathBuf,
    },
    /// Gives the host file the max_keys of the rules file, and keeps its usage. No process may have it open
    Resize {
        /// The service's rules file
        file: PathBuf,
    },
}

/// Validates the rules file at `path`, and prints a line to `output` if it is valid.
fn check_rules_file(path: &Path, output: &mut impl Write) -> Result<()> {
    load_offline_registry(path, &ManualClock::new())?;
    writeln!(
        output,
        "{}: ok",
        escape_unprintable(&path.to_string_lossy())
    )?;
    Ok(())
}

/// Returns whether `error` means that a reader such as `head` has closed the output pipe.
fn is_broken_pipe(error: &anyhow::Error) -> bool {
    error
        .downcast_ref::<io::Error>()
        .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

fn main() -> ExitCode {
    let output = &mut io::stdout().lock();
    let results = match Command::parse() {
        Command::Check { files } => files
            .iter()
            .map(|path| check_rules_file(path, output))
            .collect(),
        Command::Replay(options) => vec![replay::run(options, output)],
        Command::Show { limit, key, plan } => {
            vec![limit.show_key(&key, &plan.unwrap_or_default(), output)]
        }
        Command::Reset { limit, key, .. } => vec![match key {
            Some(key) => limit.reset_key(&key, output),
            None => limit.reset_all_keys(output),
        }],
        Command::Status { file } => vec![host::print_status(&file, output)],
        Command::Resize { file } => vec![host::resize_file(&file, output)],
    };
    let mut exit_code = ExitCode::SUCCESS;
    for result in results {
        if let Err(error) = result
            && !is_broken_pipe(&error)
        {
            eprintln!("limitry: {}", escape_unprintable(&format!("{error:#}")));
            exit_code = ExitCode::FAILURE;
        }
    }
    exit_code
}
