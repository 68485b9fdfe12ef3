//! What the solvers for matrix cores share: the tensors that they take, and the settings of `wave_scores.cuh`.

use oxidnn_core::gpu::{GpuInfo, Kernel, SourceFile};
use oxidnn_core::plan::Decline;
use oxidnn_core::source_file;
use oxidnn_core::tensor::{DType, VECTOR_BYTES};

use super::COMMON;
use crate::attention::Attention;
use crate::attention::arguments::Strided;
use crate::wave_mma::{FRAGMENT, Instruction};

static WAVE_TILES: SourceFile = source_file!("wave_tiles.cuh", FRAGMENT);
pub static SOURCE: SourceFile = source_file!("wave_scores.cuh", COMMON, WAVE_TILES);

/// The 16-bit elements in one access to global memory.
pub const VECTOR: usize = VECTOR_BYTES / 2;

/// What a mask depends on. Mirrors `MaskKind` in wave_scores.cuh.
#[derive(Clone, Copy, PartialEq)]
pub enum Mask {
    None,
    OfKeys,
    OfPositions,
}

impl Mask {
    pub fn of(problem: &Attention) -> Self {
        match problem.tensor("mask").map(|mask| Strided::strides_of("mask", mask)) {
            None => Self::None,
            Some([_, head, 0, _]) if head == 0 || problem.sizes.group() == 1 => Self::OfKeys,
            Some(_) => Self::OfPositions,
        }
    }
}

/// Whether a score needs nothing that is read or drawn for its own position, which takes many registers.
pub fn is_plain(problem: &Attention) -> bool {
    Mask::of(problem) != Mask::OfPositions && problem.tensor("bias").is_none() && !problem.settings.dropout
}

/// The instruction whose layouts the scores have, unless the tensors do not suit matrix cores.
pub fn instruction(problem: &Attention, gpu: &GpuInfo) -> Result<Instruction, Decline> {
    let dtype = problem.dtype();
    if !matches!(dtype, DType::F16 | DType::BF16) {
        return Err(Decline::DType { need: "fp16 or bf16", have: dtype });
    }
    let instruction = Instruction::for_tiles_of_16(dtype, gpu)?;
    Decline::unless_multiple("the head size of q", problem.sizes.head_size, VECTOR)?;
    Decline::unless_multiple("the head size of v", problem.sizes.value_size, VECTOR)?;
    for desc in ["q", "k", "v", "y", "dy", "dq", "dk", "dv"].into_iter().filter_map(|name| problem.tensor(name)) {
        let [batch, head, token, element, ..] = desc.broadcast_strides();
        let has_vectors = desc.alignment() == VECTOR_BYTES && element == 1 && (batch | head | token) % VECTOR == 0;
        Decline::require(has_vectors, "heads that are contiguous and aligned to 16 bytes", format_args!("{desc:?}"))?;
    }
    Ok(instruction)
}

/// Defines the settings for a wave's tile of `[own, others]` times 16 tokens.
pub fn configure(kernel: Kernel, problem: &Attention, instruction: Instruction, [own, others]: [usize; 2]) -> Kernel {
    instruction
        .configure(kernel)
        .number("HEAD_SIZE", problem.sizes.head_size)
        .number("VALUE_SIZE", problem.sizes.value_size)
        .number("OWN_TILES", own)
        .number("OTHER_TILES", others)
        .dtype("Bias", problem.tensor("bias").map(|bias| bias.dtype()))
        .number("MASK", Mask::of(problem) as usize)
        .flag("HAS_DROPOUT", problem.settings.dropout)
}
