//! Tensors without gaps, in one loop that keeps each element in a register from its load to its store.
//!
//! A map's tiles are loaded, worked on and stored in turns, so that memory and arithmetic wait for each other. This costs
//! a loop for each mode, type and direction instead, and so exists for one instruction set.

use std::arch::asm;
use std::arch::x86_64::*;
use std::ops::Range;

use bytemuck::cast;
use oxidnn_core::Result;
use oxidnn_core::cost::Cost;
use oxidnn_core::device::Address;
use oxidnn_core::plan::{Call, Decline, Problem, Solution, Solutions, boxed};
use oxidnn_core::tensor::{DType, TensorDesc};
use oxidnn_cpu::{CpuInfo, Isa};

use super::Activate;
use crate::engines::activation::{Elements, Function, Mode};
use crate::engines::formula::Elementwise;
use crate::engines::map::Pointwise;
use crate::registration::Tensors;

/// The elements of a step: one vector.
const STEP: usize = 8;
/// The fewest steps that are worth handing to another thread.
const TASK: usize = 2048;

struct Dense {
    problem: Elementwise<Activate>,
    x: TensorDesc,
    /// The operands that hold the values or their gradients, the arguments, and the result.
    names: [&'static str; 3],
    cpu: CpuInfo,
}

pub fn solve(problem: &Elementwise<Activate>, cpu: &CpuInfo) -> Solutions {
    let is_able = matches!(cpu.isa, Isa::Avx2(_) | Isa::Avx512(_)) && is_x86_feature_detected!("f16c");
    Decline::unless(is_able, "AVX2, FMA and F16C")?;
    Decline::unless(problem.formula().mode != Mode::Identity, "a mode that changes its input")?;
    Decline::unless(problem.maps().iter().all(|map| map.is_dense()), "tensors of one layout, without gaps")?;
    let operands = problem.operands();
    let result = operands.iter().find(|it| it.is_output()).unwrap_or(&operands[0]);
    boxed([Dense {
        problem: problem.clone(),
        x: Tensors::from_operands(&operands)["x"],
        names: [operands[0].name, "x", result.name],
        cpu: *cpu,
    }])
}

/// Some whole steps of the three tensors, whose type is `TYPES[TYPE]`. Only [`sweep`] makes one.
struct Steps<const TYPE: usize>([Address; 3], Range<usize>);

const TYPES: [DType; 3] = [DType::F32, DType::F16, DType::BF16];

impl<const TYPE: usize> Steps<TYPE> {
    #[inline(always)]
    fn update(self, formula: impl Fn(f32, f32) -> f32) {
        let Self([first, arguments, result], steps) = self;
        for step in steps {
            // SAFETY: `sweep`'s caller vouches for these steps and for the instructions.
            unsafe {
                let mut values = Self::load(first, step);
                let arguments = Self::load(arguments, step);
                for i in 0..STEP {
                    values[i] = formula(arguments[i], values[i]);
                }
                Self::store(result, step, values);
            }
        }
    }

    /// # Safety
    /// The step must be readable, and the CPU have the instructions.
    #[inline(always)]
    unsafe fn load(data: Address, step: usize) -> [f32; STEP] {
        // SAFETY: the caller's promise; each arm reads a step of its type.
        unsafe {
            match TYPES[TYPE] {
                DType::F16 => cast(opaque(_mm256_cvtph_ps(_mm_loadu_si128(data.cast::<__m128i>().add(step))))),
                DType::BF16 => {
                    let halves = _mm_loadu_si128(data.cast::<__m128i>().add(step));
                    cast(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(halves)))
                }
                _ => cast(_mm256_loadu_ps(data.cast::<__m256>().add(step).cast())),
            }
        }
    }

    /// # Safety
    /// The step must be this thread's to write, and the CPU have the instructions.
    #[inline(always)]
    unsafe fn store(data: Address, step: usize, values: [f32; STEP]) {
        let values: __m256 = cast(values);
        // SAFETY: the caller's promise; each arm writes a step of its type.
        unsafe {
            let halves = match TYPES[TYPE] {
                DType::F16 => _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(values),
                DType::BF16 => {
                    // As `Floats::write`: to the nearest, ties to even, and a NaN stays one.
                    let bits = _mm256_castps_si256(values);
                    let is_odd = _mm256_and_si256(_mm256_srli_epi32::<16>(bits), _mm256_set1_epi32(1));
                    let rounded = _mm256_add_epi32(_mm256_add_epi32(bits, _mm256_set1_epi32(0x7fff)), is_odd);
                    let quiet = _mm256_or_si256(bits, _mm256_set1_epi32(1 << 22));
                    let is_nan = _mm256_castps_si256(_mm256_cmp_ps::<_CMP_UNORD_Q>(values, values));
                    let words = _mm256_srli_epi32::<16>(_mm256_blendv_epi8(rounded, quiet, is_nan));
                    _mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256::<1>(words))
                }
                _ => return _mm256_storeu_ps(data.cast::<__m256>().add(step).cast(), values),
            };
            _mm_storeu_si128(data.cast::<__m128i>().add(step), halves);
        }
    }
}

/// Hides that values were fp16. The compiler would narrow the result of comparing them to 16 bits, and widen it again.
#[inline]
#[target_feature(enable = "avx")]
fn opaque(mut values: __m256) -> __m256 {
    // SAFETY: there is no instruction.
    unsafe { asm!("/* {} */", inout(ymm_reg) values, options(pure, nomem, nostack, preserves_flags)) };
    values
}

impl<const TYPE: usize> Elements<f32> for Steps<TYPE> {
    #[inline(always)]
    fn replace(self, formula: impl Fn(f32) -> f32) {
        self.update(
            #[inline(always)]
            |_, value| formula(value),
        );
    }
}

impl<const TYPE: usize> Elements<(f32, f32)> for Steps<TYPE> {
    #[inline(always)]
    fn replace(self, formula: impl Fn((f32, f32)) -> f32) {
        self.update(
            #[inline(always)]
            |x, dy| formula((x, dy)),
        );
    }
}

/// # Safety
/// The CPU must have the instructions. The steps must lie in each tensor, and the result's be this thread's to write.
#[target_feature(enable = "avx2,fma,f16c")]
unsafe fn sweep<const TYPE: usize>(function: Function, is_gradient: bool, tensors: [Address; 3], steps: Range<usize>) {
    let steps = Steps::<TYPE>(tensors, steps);
    match is_gradient {
        true => function.gradient_loops(steps),
        false if function.is_cheap() => function.cheap_loops(steps),
        false => function.costly_loops(steps),
    }
}

impl Solution for Dense {
    fn config(&self) -> String {
        "steps".into()
    }

    fn cost(&self) -> Cost {
        // Wider vectors win back what a map loses.
        let cycles = self.problem.work().bytes / 12.0 * (self.cpu.isa.lanes() / 8) as f64;
        let tasks = self.x.len().div_ceil(STEP * TASK).max(1);
        self.cpu.parallel(tasks, cycles / tasks as f64)
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        let Activate { pass, mode, .. } = self.problem.formula();
        let x = &self.x;
        let function = mode.with(call.scalars);
        let tensors = self.names.map(|name| call.tensor(name));
        let sweep = match x.dtype() {
            DType::F16 => sweep::<1>,
            DType::BF16 => sweep::<2>,
            _ => sweep::<0>,
        };
        let steps = x.len() / STEP;
        let size = x.dtype().size();
        let task = (steps / (8 * call.pool().threads())).max(TASK);
        // SAFETY: `solve` found the instructions, the caller vouches for the tensors, and the ranges do not overlap.
        call.pool().for_each_range(steps, task, |steps| unsafe { sweep(function, pass.is_backward(), tensors, steps) });

        let done = steps * STEP * size;
        let left = x.len() % STEP * size;
        if left > 0 {
            let mut padded = [[0f32; STEP]; 3];
            let copies = padded.each_mut().map(|it| Address::from(it.as_mut_ptr().cast::<u8>()));
            // SAFETY: the elements that are left, which go through one step of our own.
            unsafe {
                (0..2).for_each(|i| copies[i].cast::<u8>().copy_from(tensors[i].plus(done).cast(), left));
                sweep(function, pass.is_backward(), copies, 0..1);
                copies[2].cast::<u8>().copy_to(tensors[2].plus(done).cast(), left);
            }
        }
        Ok(())
    }
}
