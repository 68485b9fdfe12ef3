//! Runs the command on the CPU, in a folder that also holds its cache.

use std::path::Path;
use std::process::Command;

use serde_json::Value;

pub struct Outcome {
    pub status: i32,
    pub out: String,
    pub err: String,
}

/// The command for `line`. Any `wrapper` is a program and its arguments, which then start ours.
pub fn command(folder: &Path, wrapper: &[&str], line: &str) -> Command {
    let mut words = wrapper.iter().copied().chain([env!("CARGO_BIN_EXE_oxidnn"), "--device", "cpu"]);
    let mut command = Command::new(words.next().unwrap());
    command.args(words).args(line.split_whitespace()).env("OXIDNN_CACHE_DIR", folder.join("cache")).current_dir(folder);
    command
}

pub fn finish(command: &mut Command) -> Outcome {
    let output = command.output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Outcome { status: output.status.code().unwrap(), out: text(output.stdout), err: text(output.stderr) }
}

pub fn run_in(folder: &Path, line: &str, environment: &[(&str, &str)]) -> Outcome {
    finish(command(folder, &[], line).envs(environment.iter().copied()))
}

pub fn run(line: &str) -> Outcome {
    run_in(tempfile::tempdir().unwrap().path(), line, &[])
}

pub fn replay(log: impl AsRef<[u8]>, flags: &str) -> Outcome {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("log"), log).unwrap();
    run_in(folder.path(), &format!("replay log {flags}"), &[])
}

pub fn rows(outcome: &Outcome) -> Vec<Value> {
    outcome.out.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}
