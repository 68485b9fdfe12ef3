//! NVIDIA's GPUs, drivers and compilers as people have them, played by the libraries in `cuda_stand_in`.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use crate::run::{Outcome, finish};

const CONV: &str = "convfp16 -n 32 -c 64 -H 28 -W 28 -k 128 -y 1 -x 1 -F 1 -I NHWC -f NHWC -O NHWC -V 0 -t 0";
/// Its products with the input are children of its program.
const LSTM: &str = "rnnfp16 -n 8 -W 256 -H 256 -l 1 -k 64 -m lstm -F 1 -V 0 -t 0";
const NOTICE: &str = "oxidnn: other solvers";

/// Holds `driver`, and a folder for each release of NVRTC. It is `None` without a C compiler.
static LIBRARIES: LazyLock<Option<PathBuf>> = LazyLock::new(|| {
    if let Err(why) = Command::new("cc").arg("--version").output() {
        oxidnn_check::skip("the stand-in for NVIDIA's driver, which needs a C compiler", &why);
        return None;
    }
    let root = Path::new(env!("CARGO_TARGET_TMPDIR")).join("cuda_stand_in");
    let sources = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/cuda_stand_in");
    let build = |source: &str, library: &str, flags: Vec<String>| {
        let library = root.join(library);
        std::fs::create_dir_all(library.parent().unwrap()).unwrap();
        let mut cc = Command::new("cc");
        cc.args(["-std=gnu2x", "-shared", "-fPIC"]).args(flags).arg(sources.join(source)).arg("-o").arg(library);
        assert!(cc.status().unwrap().success());
    };

    let table = include_str!("../../../oxidnn-cuda/src/sys.rs").lines();
    let functions = table.filter_map(|line| Some(line.strip_prefix("    cu")?.split_once('(')?.0));
    let others = functions.filter(|name| !include_str!("../cuda_stand_in/driver.c").contains(&format!(" cu{name}(")));
    build("driver.c", "driver/libcuda.so.1", others.map(|name| format!("-Wl,--defsym=cu{name}=succeed")).collect());

    for (major, minor, architectures) in [(12, 4, "61,70,80,90"), (12, 9, "61,70,80,90,120"), (13, 0, "80,90,120")] {
        let flags =
            [format!("-DMAJOR={major}"), format!("-DMINOR={minor}"), format!("-DARCHITECTURES={architectures}")];
        build("nvrtc.c", &format!("{major}.{minor}/lib/libnvrtc.so.{major}"), flags.into());
    }
    Some(root)
});

/// A computer with the stand-in driver and an empty cache.
struct Machine {
    libraries: &'static Path,
    folder: tempfile::TempDir,
    environment: Vec<(&'static str, PathBuf)>,
}

impl Machine {
    /// `gpus` are compute capabilities.
    fn with_gpus(gpus: &str) -> Option<Self> {
        let machine =
            Self { libraries: LIBRARIES.as_ref()?, folder: tempfile::tempdir().unwrap(), environment: vec![] };
        Some(machine.with("STAND_IN_GPUS", gpus).with_nvrtc("CUDA_HOME", "13.0"))
    }

    fn with(mut self, variable: &'static str, value: impl Into<PathBuf>) -> Self {
        self.environment.push((variable, value.into()));
        self
    }

    fn with_nvrtc(self, variable: &'static str, folder: &str) -> Self {
        let folder = self.libraries.join(folder);
        self.with(variable, folder)
    }

    fn run(&self, line: &str) -> Outcome {
        let mut command = Command::new(env!("CARGO_BIN_EXE_oxidnn"));
        command.args(line.split_whitespace()).current_dir(&self.folder).env_clear();
        command.env("OXIDNN_CACHE_DIR", self.folder.path()).env("LD_LIBRARY_PATH", self.libraries.join("driver"));
        finish(command.envs(self.environment.iter().cloned()))
    }

    /// What a command that succeeds prints on standard error.
    fn log_of(&self, line: &str) -> String {
        let Outcome { status, out, err } = self.run(line);
        assert_eq!(status, 0, "{line}\n{out}{err}");
        err
    }
}

#[track_caller]
fn assert_has(text: &str, piece: &str) {
    assert!(text.contains(piece), "\"{piece}\" is not in\n{text}");
}

#[test]
fn auto_passes_over_a_gpu_that_is_too_old() {
    const REASON: &str = "cuda:0 is not available: the Stand-in is sm_61, and oxidnn needs sm_70 (Volta) or later";
    let Some(machine) = Machine::with_gpus("61 90") else { return };
    assert_has(&machine.log_of(CONV), "device: cuda:1 (Stand-in, sm_90");
    assert_has(&machine.log_of(&format!("--target sm_80 {CONV}")), "device: cuda:1 (Stand-in, sm_90 as sm_80");
    assert_has(&machine.run(&format!("--device cuda {CONV}")).err, REASON);
    let listing = machine.run("devices").out;
    assert_has(&listing, REASON);
    assert_has(&listing, "cuda:1 (Stand-in");
    assert_has(&machine.with("STAND_IN_GPUS", "61").log_of("activ -n 1"), "device: cpu");
}

#[test]
fn each_gpu_gets_an_nvrtc_that_knows_it() {
    let Some(machine) = Machine::with_gpus("70 120") else { return };
    let releases = |machine: &Machine| {
        let listing = machine.run("devices").out;
        Vec::from_iter(listing.lines().filter_map(|line| Some(line.strip_prefix("    NVRTC ")?[..4].to_owned())))
    };
    let machine = machine.with_nvrtc("CUDA_PATH", "12.4");
    assert_eq!(releases(&machine), ["12.4", "13.0"]);
    let machine = machine.with("STAND_IN_DRIVER", "12").with_nvrtc("CONDA_PREFIX", "12.9");
    assert_eq!(releases(&machine), ["12.4", "12.9"]);
}

#[test]
fn errors_and_the_listing_say_which_nvrtc_to_install() {
    let cases = [
        ("70", "13", "13.0/lib", "cannot compile for sm_70; run `pip install --upgrade nvidia-cuda-nvrtc-cu12`"),
        ("120", "13", "12.4/lib", "cannot compile for sm_120; run `pip install --upgrade nvidia-cuda-nvrtc`"),
        (
            "90",
            "12",
            "13.0/lib",
            "the driver, which is for CUDA 12; run `pip install --upgrade nvidia-cuda-nvrtc-cu12`",
        ),
    ];
    for (gpu, driver, nvrtc, advice) in cases {
        let Some(machine) = Machine::with_gpus(gpu) else { return };
        let machine = machine.with("STAND_IN_DRIVER", driver).with_nvrtc("OXIDNN_NVRTC", nvrtc);
        assert_has(&machine.run("devices").out, advice);
        assert_has(&machine.run(CONV).err, advice);
    }
}

#[test]
fn without_pools_memory_is_freed_once_its_stream_is_done() {
    let Some(machine) = Machine::with_gpus("80") else { return };
    assert!(!machine.log_of(LSTM).contains("plain"));
    let log = machine.with("STAND_IN_NO_POOLS", "1").log_of(LSTM);
    assert_has(&log, "launch rnn_");
    assert_has(&log, "plain allocation");
    assert_eq!(log.matches("plain free\n").count(), log.matches("plain allocation").count(), "{log}");
}

#[test]
fn recurrent_layers_take_only_the_clusters_that_the_driver_allows() {
    let Some(machine) = Machine::with_gpus("90") else { return };
    // The 256 units make a cluster of 16 blocks with 16 each, or of 8 with 32.
    let line = format!("explain {LSTM}");
    assert_has(&machine.run(&line).out, "cluster-units16");
    let machine = machine.with("STAND_IN_CLUSTERS", "8");
    let offered = machine.run(&line).out;
    assert!(offered.contains("cluster-units32") && !offered.contains("cluster-units16"), "{offered}");
    let log = machine.log_of(LSTM);
    assert!(log.contains("launch rnn_persistent") && !log.contains(NOTICE), "{log}");
}

#[test]
fn the_next_solver_runs_if_a_kernel_fails_to_compile_load_or_launch() {
    let Some(sound) = Machine::with_gpus("90") else { return };
    for line in [CONV, LSTM] {
        let log = sound.log_of(line);
        assert!(log.contains("launch igemm_sm90\n") && !log.contains(NOTICE), "{line}\n{log}");
    }
    let faults = [
        ("STAND_IN_BROKEN", "the stand-in does not like this kernel"),
        ("STAND_IN_NO_ROOM", "no room for one of its blocks"),
        ("STAND_IN_REFUSED", "CUDA error 701"),
    ];
    for (fault, reason) in faults {
        for line in [CONV, LSTM, &format!("{CONV} --tune")] {
            let log = Machine::with_gpus("90").unwrap().with(fault, "igemm_sm90").log_of(line);
            assert!(log.contains("launch igemm_") && !log.contains("launch igemm_sm90\n"), "{fault} {line}\n{log}");
            assert_eq!(log.matches(NOTICE).count(), 1, "{fault} {line}\n{log}");
            assert_has(&log, reason);
        }
    }
}

#[test]
fn a_failure_is_told_once_and_never_stored_and_a_named_solver_has_no_fallback() {
    let Some(machine) = Machine::with_gpus("90") else { return };
    let machine = machine.with("STAND_IN_BROKEN", "igemm_sm90");
    std::fs::write(machine.folder.path().join("log"), format!("MIOpenDriver {CONV}\nMIOpenDriver {CONV} -k 256"))
        .unwrap();
    assert_eq!(machine.log_of("tune log").matches(NOTICE).count(), 1);
    assert_has(&machine.run("cache info").out, "\n0 tuned problems");

    let Outcome { status, err, .. } = machine.run(&format!("{CONV} -S igemm_sm90"));
    assert_eq!(status, 1);
    assert_has(&err, "compiling igemm_sm90");
}

#[test]
fn calibrate_times_the_lines_of_a_log_if_all_are_valid() {
    let Some(machine) = Machine::with_gpus("90") else { return };
    let file = |name| machine.folder.path().join(name);
    std::fs::write(file("good"), format!("MIOpenDriver {CONV}\n")).unwrap();
    std::fs::write(file("bad"), "MIOpenDriver convfp16 -n many\n").unwrap();

    let Outcome { status, err, .. } = machine.run("calibrate good bad --timings timings");
    assert_eq!(status, 1);
    assert_has(&err, "many");
    assert!(!file("timings").exists());

    machine.log_of("calibrate good --timings timings");
    let timings = std::fs::read_to_string(file("timings")).unwrap();
    assert_has(&timings, r#""entries":1}"#);
    assert_has(&timings, "convfp16 -n 32 -c 64 -H 28 -W 28 -k 128");
}

#[test]
fn the_selftest_says_that_it_compiles_only_on_a_gpu() {
    const SELFTEST: &str = "selftest --op glu --check results --cases 3";
    let Some(machine) = Machine::with_gpus("90") else { return };
    // The stand-in computes nothing, so the checks themselves fail.
    assert_has(&machine.run(SELFTEST).err, "are compiled first");
    let log = machine.log_of(&format!("--device cpu {SELFTEST}"));
    assert!(!log.contains("compiled"), "{log}");
}
