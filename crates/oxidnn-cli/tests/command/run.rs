//! Runs the command on the CPU, in a folder that also holds its cache.

use std::path::Path;
use std::process::Command;

use serde_json::Value;

pub struct Outcome {
    pub status: i32,
    pub out: String,
    pub err: String,
}

pub fn run_in(folder: &Path, line: &str, environment: &[(&str, &str)]) -> Outcome {
    let mut command = Command::new(env!("CARGO_BIN_EXE_oxidnn"));
    command.env("OXIDNN_CACHE_DIR", folder.join("cache"));
    command.args(["--device", "cpu"]).args(line.split_whitespace()).envs(environment.iter().copied());
    let output = command.current_dir(folder).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Outcome { status: output.status.code().unwrap(), out: text(output.stdout), err: text(output.stderr) }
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
