//! A child program that prints `ready`, and then responds to each line on its stdin with one line.

use std::io::{BufRead, BufReader, Lines, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};

/// Returns the path of `name` in the directory in which `make bench` builds the programs.
pub fn get_build_path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../build")
        .join(name)
}

pub struct Program {
    child: Child,
    lines: Lines<BufReader<ChildStdout>>,
}

impl Program {
    pub fn start(name: &str, arguments: &[&str]) -> Self {
        Self::start_with_environment(name, arguments, &[])
    }

    /// Starts the program `name` with `arguments`, and with `variables` added to its environment.
    pub fn start_with_environment(
        name: &str,
        arguments: &[&str],
        variables: &[(&str, &str)],
    ) -> Self {
        let mut command = Command::new(get_build_path(name));
        command.args(arguments).envs(variables.iter().copied());
        Self::spawn(command)
    }

    /// Starts `command`, and waits until it is ready.
    pub fn spawn(mut command: Command) -> Self {
        let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut child = child.expect("cannot start the program; `make bench` builds it");
        let lines = BufReader::new(child.stdout.take().expect("the program has no pipe")).lines();
        let mut program = Self { child, lines };
        assert_eq!(program.read_line(), "ready");
        program
    }

    fn read_line(&mut self) -> String {
        self.lines
            .next()
            .and_then(Result::ok)
            .expect("the program did not respond")
    }

    /// Sends `line` to the program, and returns the numbers in its response.
    pub fn send_command(&mut self, line: &str) -> Vec<u64> {
        let input = self.child.stdin.as_mut().expect("the program has no pipe");
        input
            .write_all(format!("{line}\n").as_bytes())
            .expect("cannot write to the program");
        self.read_line()
            .split(' ')
            .map(|word| word.parse().expect("the program's output is not a number"))
            .collect()
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // `wait` closes the program's stdin, which makes it exit.
        let _ = self.child.wait();
    }
}
