//! Tuned kernels must not spill registers, but for those that are listed here.

use std::collections::BTreeMap;
use std::sync::Mutex;

use oxidnn_core::gpu::Kernel;
use oxidnn_cuda::CudaCompiler;

/// Variants of a kernel that spill, and for which no remedy is known that costs nothing.
struct KnownSpill {
    entry: &'static str,
    /// The settings that all of these variants have.
    settings: &'static [(&'static str, &'static str)],
    /// The most bytes of spill stores that NVRTC 13.0 reports for any of them.
    bytes: usize,
    reason: &'static str,
}

const KNOWN_SPILLS: &[KnownSpill] = &[
    KnownSpill {
        entry: "attention_wave_key_gradients",
        settings: &[("VALUE_SIZE", "512"), ("OTHER_TILES", "1")],
        bytes: 4,
        reason: "the sums of dv alone take half of a lane's registers, and this is the smallest tile",
    },
    KnownSpill {
        entry: "attention_wave_forward",
        settings: &[("VALUE_SIZE", "512"), ("Bias", "f32"), ("MASK", "1")],
        bytes: 1088,
        reason: SLICED_HEADS,
    },
    KnownSpill { entry: "attention_wave_forward", settings: &[("HAS_DROPOUT", "1")], bytes: 88, reason: SCORE_TERMS },
    KnownSpill { entry: "attention_wave_forward", settings: &[("OWN_TILES", "2")], bytes: 32, reason: TWO_TILES },
    KnownSpill { entry: "attention_wave_key_gradients", settings: &[("OWN_TILES", "2")], bytes: 40, reason: TWO_TILES },
    KnownSpill {
        entry: "attention_sm90_forward",
        settings: &[("BLOCKS_PER_SM", "4")],
        bytes: 116,
        reason: MANY_BLOCKS,
    },
    KnownSpill {
        entry: "attention_sm90_query_gradient",
        settings: &[("BLOCKS_PER_SM", "3")],
        bytes: 128,
        reason: MANY_BLOCKS,
    },
    KnownSpill { entry: "attention_sm90_forward", settings: &[("SLICES", "2")], bytes: 244, reason: SLICED_HEADS },
    KnownSpill {
        entry: "attention_sm90_key_gradients",
        settings: &[("HAS_DROPOUT", "1")],
        bytes: 12,
        reason: SCORE_TERMS,
    },
    KnownSpill { entry: "attention_sm90_key_gradients", settings: &[("SLICES", "2")], bytes: 8, reason: SLICED_HEADS },
    KnownSpill { entry: "attention_sm90_forward", settings: &[("HAS_DROPOUT", "1")], bytes: 8, reason: SCORE_TERMS },
    KnownSpill {
        entry: "igemm_sm80",
        settings: &[("WIDE", "1")],
        bytes: 24,
        reason: "beyond 2^31 elements each of a thread's offsets takes two registers, beside 128 accumulators",
    },
    KnownSpill {
        entry: "igemm_sm80",
        settings: &[("HALO", "16")],
        bytes: 56,
        reason: "a halo's rows and flags come on top of 128 accumulators, and it saves most of A's loads",
    },
    KnownSpill {
        entry: "igemm_sm80",
        settings: &[("KIND", "2"), ("TILE_M", "256"), ("TILE_N", "128")],
        bytes: 8,
        reason: "a weight gradient's loader keeps the digits of K beside 128 accumulators and two slices",
    },
    KnownSpill {
        entry: "rnn_persistent",
        settings: &[("HIDDEN", "128"), ("T", "f32")],
        bytes: 44,
        reason: HELD_WEIGHTS,
    },
    KnownSpill {
        entry: "rnn_persistent",
        settings: &[("HIDDEN", "768"), ("T", "f16")],
        bytes: 16,
        reason: HELD_WEIGHTS,
    },
    KnownSpill {
        entry: "rnn_persistent",
        settings: &[("HIDDEN", "1500"), ("T", "f16")],
        bytes: 26,
        reason: HELD_WEIGHTS,
    },
    KnownSpill {
        entry: "rnn_persistent",
        settings: &[("HIDDEN", "1760"), ("T", "f16")],
        bytes: 8,
        reason: HELD_WEIGHTS,
    },
    KnownSpill {
        entry: "rnn_persistent",
        settings: &[("HIDDEN", "1024"), ("BACKWARD", "1")],
        bytes: 160,
        reason: HELD_WEIGHTS,
    },
];

const SCORE_TERMS: &str = "dropout with a mask or a bias leaves the sums too few registers";
const TWO_TILES: &str = "a second tile of its own tokens halves a wave's reads of shared memory, which gains more";
const SLICED_HEADS: &str = "the sums take 128 registers, and this is the smallest tile";
const MANY_BLOCKS: &str = "a bias or a mask overflows the few registers that so many blocks leave a thread, but short \
    sequences are bound by latency, which those blocks hide";
const HELD_WEIGHTS: &str = "the weights take every register that the placement expects to be free, and each fragment \
    fewer would be read from shared memory in every step";

impl KnownSpill {
    fn covers(&self, kernel: &Kernel) -> bool {
        let has = |&(name, value): &(&str, &str)| kernel.settings().any(|(own, text)| own == name && text == value);
        kernel.entry() == self.entry && self.settings.iter().all(has)
    }
}

/// Whether a kernel needs an architecture's own instructions.
pub fn is_tuned(kernel: &Kernel) -> bool {
    // Reading the sources again for each of many thousand variants would take longer than compiling the chosen ones.
    static BY_FILES: Mutex<BTreeMap<Vec<&str>, bool>> = Mutex::new(BTreeMap::new());
    let files = kernel.files().iter().map(|file| file.name).collect();
    let has_tuned_files = *BY_FILES.lock().unwrap().entry(files).or_insert_with(|| CudaCompiler::is_tuned(kernel));
    // These two include their headers only if a setting asks for them.
    let uses_tensor_cores = kernel.settings().any(|(name, value)| name == "TENSOR_CORES" && value == "1");
    has_tuned_files || kernel.cluster_blocks() > 1 || uses_tensor_cores
}

/// Adds up the spill stores in the assembler's report, which has a figure for each function. It is `None` without any.
fn spilled_bytes(log: &str) -> Option<usize> {
    let figures = log.split([',', '\n']).filter_map(|clause| clause.trim().strip_suffix(" bytes spill stores"));
    figures.map(|bytes| bytes.parse::<usize>().unwrap()).reduce(|sum, bytes| sum + bytes)
}

/// Fails if a tuned kernel spills more than it is known to, given the compiler's log.
pub fn check(kernel: &Kernel, log: &str) -> Result<(), String> {
    let bytes =
        spilled_bytes(log).ok_or_else(|| format!("{kernel}\n    has no figure for spills in its log:\n{log}"))?;
    match KNOWN_SPILLS.iter().filter(|known| known.covers(kernel)).max_by_key(|known| known.bytes) {
        None if bytes > 0 => Err(format!("{kernel}\n    spills {bytes} bytes, and tuned kernels must not spill")),
        Some(known) if bytes > known.bytes => {
            Err(format!("{kernel}\n    spills {bytes} bytes, and may spill only {}: {}", known.bytes, known.reason))
        }
        _ => Ok(()),
    }
}

#[test]
fn spills_are_read_from_the_assemblers_report() {
    let log = "ptxas info    : Function properties for rows\n\
        ptxas         .     24 bytes stack frame, 16 bytes spill stores, 20 bytes spill loads\n\
        ptxas info    : Used 64 registers, used 1 barriers";
    assert_eq!(spilled_bytes(log), Some(16));
    assert_eq!(spilled_bytes("ptxas info    : Used 64 registers"), None);
}
