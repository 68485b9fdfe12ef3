//! Targets that are named without their GPU.

use std::path::Path;
use std::process::Command;

use crate::run::{Outcome, finish, run, run_in};

const CONV: &str = "convfp16 -n 1 -c 64 -H 14 -W 14 -k 64 -y 3 -x 3 -p 1 -q 1 -F 1";

fn run_without_device(folder: &Path, line: &str, environment: &[(&str, &str)]) -> Outcome {
    let mut command = Command::new(env!("CARGO_BIN_EXE_oxidnn"));
    command.args(line.split_whitespace()).current_dir(folder);
    finish(command.env("OXIDNN_CACHE_DIR", folder.join("cache")).envs(environment.iter().copied()))
}

#[test]
fn explain_names_the_feature_that_a_target_lacks() {
    let folder = tempfile::tempdir().unwrap();
    let explain = |target| run_without_device(folder.path(), &format!("explain --target {target} {CONV}"), &[]);
    let Outcome { status, out, err } = explain("sm_89");
    assert_eq!(status, 0, "{err}");
    assert_eq!(err, "device: offline (NVIDIA GeForce RTX 4090, sm_89, 128 SMs)\n");
    assert!(
        out.contains("igemm_sm80:") && out.contains("igemm_sm90 declines: needs wgmma, which sm_89 lacks"),
        "{out}"
    );
    assert!(explain("H100").out.contains("igemm_sm90:"));
    assert!(explain("t4").out.contains("igemm_sm80:"));
    assert!(explain("v100").out.contains("igemm_sm80 declines: needs ldmatrix, which sm_70 lacks"));

    let Outcome { status, err, .. } = explain("sm_91");
    assert_eq!(status, 2);
    assert!(err.contains("the target must be one of sm_70, ") && err.contains("got sm_91"), "{err}");
}

#[test]
fn a_cpu_refuses_a_target_and_ignores_the_variable() {
    let Outcome { status, err, .. } = run("--target sm_80 activ");
    assert_eq!(status, 2);
    assert!(err.contains("the device for the target sm_80 must be a GPU, got cpu"), "{err}");
    let folder = tempfile::tempdir().unwrap();
    assert_eq!(run_in(folder.path(), &format!("explain {CONV}"), &[("OXIDNN_TARGET", "sm_80")]).status, 0);
}

#[test]
fn a_base_command_keeps_its_own_flag_of_that_name() {
    for prefix in ["", "explain "] {
        let Outcome { status, err, .. } = run(&format!("{prefix}softmarginloss -D 4x6 --target 4x6"));
        assert_eq!(status, 0, "{err}");
    }
}

#[test]
fn warm_fills_a_targets_cache_with_only_a_compiler() {
    if let Err(why) = oxidnn_backends::Platform::Cuda.compiler(None) {
        return oxidnn_check::skip("warming the cache for a target", &why);
    }
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("log"), "MIOpenDriver activ -n 2 -c 8 -H 4 -W 4 -F 1 -V 0").unwrap();
    let warm =
        |target, environment| run_without_device(folder.path(), &format!("warm --target {target} log"), environment);
    let Outcome { status, err, .. } = warm("a100", &[]);
    assert_eq!(status, 0, "{err}");
    assert!(folder.path().join("cache/kernels/sm_80").read_dir().unwrap().count() > 0);

    let no_compiler = &[("OXIDNN_NVRTC", "missing")];
    assert_eq!(warm("a100", no_compiler).status, 0, "every kernel is in the cache");
    assert!(warm("l4", no_compiler).err.contains("NVRTC is not available"), "another architecture needs its own");
}

#[test]
fn without_a_gpu_warm_compiles_the_candidates_of_tuning_and_times_none() {
    if let Err(why) = oxidnn_backends::Platform::Cuda.compiler(None) {
        return oxidnn_check::skip("warming the cache for tuning", &why);
    }
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("log"), "MIOpenDriver softmax -n 4096 -c 256 -H 1 -W 1 -F 1").unwrap();
    let kernels_after = |line| {
        let Outcome { status, err, .. } = run_without_device(folder.path(), line, &[]);
        assert_eq!(status, 0, "{err}");
        folder.path().join("cache/kernels/sm_80").read_dir().unwrap().count()
    };
    assert!(kernels_after("warm --target a100 log") < kernels_after("warm --target a100 --tune log"));
    assert!(run_without_device(folder.path(), "cache", &[]).out.contains("0 tuned problems"));
}

#[test]
fn calibrate_fits_the_timings_of_any_model_of_the_targets_size() {
    let folder = tempfile::tempdir().unwrap();
    let run = |line: &str, environment| run_without_device(folder.path(), line, environment);
    let explained = run(&format!("explain --target h100 {CONV}"), &[]).out;
    let solution = explained.split_whitespace().find(|word| word.starts_with("igemm_sm90:")).unwrap();

    // The CPU's export has the problem's key, which does not depend on the device.
    std::fs::write(folder.path().join("log"), format!("MIOpenDriver {CONV}")).unwrap();
    assert_eq!(run("--device cpu tune log", &[]).status, 0);
    assert_eq!(run("cache export timings", &[]).status, 0);
    let export = std::fs::read_to_string(folder.path().join("timings")).unwrap();
    let (header, entry) = export.split_once('\n').unwrap();
    let mut entry: serde_json::Value = serde_json::from_str(entry).unwrap();
    entry["device"] = "Some other H100, sm_90 x132".into();
    entry["ranking"] = serde_json::json!([[solution, 12.5]]);
    std::fs::write(folder.path().join("timings"), format!("{header}\n{entry}\n")).unwrap();

    let Outcome { status, out, err } = run("calibrate --from timings --table table --target h100", &[]);
    assert_eq!(status, 0, "{err}");
    assert!(out.contains("1 solutions of 1 problems"), "{out}");
    assert!(std::fs::read_to_string(folder.path().join("table")).unwrap().contains("\nlaunch "));

    let Outcome { status, err, .. } = run("calibrate --from timings --table table --target a100", &[]);
    assert_eq!(status, 1);
    assert!(err.contains("no timings for NVIDIA A100") && err.contains("Some other H100"), "{err}");
}

/// The estimate for a ReLU that streams 200 MB on an H100.
fn estimate_us(folder: &Path, environment: &[(&str, &str)]) -> f64 {
    let line = "explain --target h100 activfp16 --shape 50000000 -m relu -F 1";
    let out = run_without_device(folder, line, environment).out;
    let row = out.lines().find(|line| line.starts_with("map_gpu:")).unwrap();
    row.split_whitespace().nth(2).unwrap().parse().unwrap()
}

#[test]
fn a_stored_cost_table_of_format_1_is_used() {
    let folder = tempfile::tempdir().unwrap();
    // It was fitted to ten times the real timings.
    let stored = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stored/calibrated-1");
    let shipped = estimate_us(folder.path(), &[]);
    assert!(estimate_us(folder.path(), &[("OXIDNN_CACHE_DIR", stored)]) > 8.0 * shipped);
}

#[test]
fn a_calibration_lasts_until_the_cache_is_cleared() {
    let folder = tempfile::tempdir().unwrap();
    let shipped = estimate_us(folder.path(), &[]);
    let entry = serde_json::json!({
        "device": "NVIDIA H100 80GB HBM3, sm_90 x132",
        "problem": "activfp16 --shape 50000000 -m 3 -F 1",
        "workspace_limit": null,
        "choices": "",
        "ranking": [["map_gpu:lanes8", 3.0 * shipped]],
    });
    let header = r#"{"format":"oxidnn tuning","version":1,"entries":1}"#;
    std::fs::write(folder.path().join("timings"), format!("{header}\n{entry}\n")).unwrap();
    assert_eq!(run_without_device(folder.path(), "calibrate --from timings --target h100", &[]).status, 0);
    assert!(estimate_us(folder.path(), &[]) > 2.0 * shipped);
    assert_eq!(run_without_device(folder.path(), "cache clear", &[]).status, 0);
    assert_eq!(estimate_us(folder.path(), &[]), shipped);
}
