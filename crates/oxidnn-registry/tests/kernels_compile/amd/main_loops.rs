//! The machine code of the kernels for AMD's matrix cores.
//!
//! It takes the kernels that default plans choose for a few hot layers, or a sample of them unless the run is thorough.
//! `OXIDNN_WORKLOAD=FILE` names other layers, and `--nocapture` shows each main loop's instructions by kind.

use std::collections::BTreeMap;

use oxidnn_check::sampled;
use oxidnn_core::device::Target;
use oxidnn_core::gpu::{Compiler, Kernel};
use oxidnn_hip::HipCompiler;

use super::disassembly::{Instruction, disassemble, main_loop};
use super::{compile, compilers, figure, scratch_bytes, setting, uses_matrix_cores};
use crate::{default_choices, workload_or};

const WORKLOAD: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/kernels_compile/amd/workload.txt");
/// One of each generation that ROCm 6 knows.
const ARCHITECTURES: &str = "gfx90a,gfx942,gfx1100,gfx1201";
const SIMDS_PER_SM: usize = 4;
/// A hot main loop has at most this many vector instructions for each matrix instruction. Those compete with the products
/// for the same SIMD, while scalar instructions and waits do not.
const MOST_VECTOR_BY_MATRIX: usize = 5;

fn kind(instruction: &Instruction) -> &'static str {
    match instruction.text.split('_').next() {
        _ if instruction.is_matrix() => "matrix",
        Some("v") => "vector",
        Some("ds") => "LDS",
        Some("s") => "scalar",
        _ => "memory",
    }
}

/// The matrix instructions between a loop's last load and its next wait for all loads.
fn hiding_products(body: &[Instruction]) -> Option<usize> {
    let waits_for_all =
        |it: &Instruction| it.text.contains("vmcnt(0)") || it.text.contains("loadcnt") && it.text.ends_with(" 0x0");
    let last_load = body.iter().rposition(|it| it.text.starts_with("buffer_load"))?;
    let following = body.iter().cycle().skip(last_load).take(body.len());
    Some(following.take_while(|it| !waits_for_all(it)).filter(|it| it.is_matrix()).count())
}

/// Compiles a kernel, and says what is wrong with it.
fn faults_of(compiler: &HipCompiler, kernel: &Kernel, is_hot: bool) -> Vec<String> {
    let gpu = compiler.info();
    let compiled = match compile(compiler, kernel) {
        Ok(compiled) => compiled,
        Err(fault) => return vec![fault],
    };
    let scratch_bytes = scratch_bytes(&compiled.log);
    let waves = figure(&compiled.log, "Occupancy [waves/SIMD]:") * SIMDS_PER_SM;
    let planned_blocks = setting(kernel, "BLOCKS_PER_SM").map_or(1, |blocks| blocks.parse().unwrap());
    let planned_waves = planned_blocks * kernel.threads() / gpu.warp;

    let instructions = disassemble(&compiled.image, &gpu.architecture.name);
    let body = main_loop(&instructions).unwrap_or_default();
    let count = |wanted: &str| body.iter().filter(|instruction| kind(instruction) == wanted).count();
    let mix = ["matrix", "vector", "LDS", "memory", "scalar"].map(|kind| format!("{} {kind}", count(kind))).join(", ");
    println!("    a main loop of {mix}");

    let branches = body.iter().filter(|instruction| instruction.text.contains("branch")).count();
    let is_crowded = count("vector") > MOST_VECTOR_BY_MATRIX * count("matrix");
    let stalls = hiding_products(body).is_some_and(|products| 2 * products < count("matrix"));
    let checks = [
        (body.is_empty(), "has no loop with a matrix instruction".into()),
        (scratch_bytes > 0, format!("uses {scratch_bytes} bytes of scratch memory")),
        (waves < planned_waves, format!("has room for {waves} waves, and not {planned_waves}")),
        (body.iter().any(|it| it.text.starts_with("flat_")), "has lost an address space".into()),
        (is_hot && branches > 1, "branches in its main loop".into()),
        (is_hot && stalls, "waits for its loads within half a step".into()),
        (is_hot && is_crowded, format!("has a main loop of {mix}")),
    ];
    let faults = checks.into_iter().filter(|(is_at_fault, _)| *is_at_fault);
    faults.map(|(_, fault): (_, String)| format!("{gpu}: this kernel {fault}: {kernel}")).collect()
}

#[test]
fn hot_layers_choose_the_matrix_cores() {
    for name in ARCHITECTURES.split(',').chain(["gfx950", "gfx1151"]) {
        let gpu = oxidnn_hip::target(name).unwrap();
        for choice in default_choices(WORKLOAD, &Target::Gpu(gpu.clone())) {
            // RDNA has no matrix instruction for fp32.
            let may_do_without = gpu.warp == 32 && choice.problem().operands()[0].desc.dtype().size() == 4;
            let uses_them = choice.solution().kernels().into_iter().any(uses_matrix_cores);
            assert!(uses_them || may_do_without, "{name} takes {} for {:?}", choice.label(), choice.problem());
        }
    }
}

#[test]
fn are_mostly_matrix_instructions_and_use_no_scratch() {
    let path = workload_or(WORKLOAD);
    let mut faults = Vec::new();
    for (index, compiler) in compilers(ARCHITECTURES).into_iter().enumerate() {
        let choices = default_choices(&path, &Target::Gpu(compiler.info().clone()));
        let kernels = choices.iter().flat_map(|choice| choice.solution().kernels()).filter(|it| uses_matrix_cores(it));
        let distinct = BTreeMap::from_iter(kernels.map(|kernel| (kernel.to_string(), kernel)));
        assert!(!distinct.is_empty(), "no layer of {path} uses the matrix cores of {}", compiler.info());
        let is_hot = path == WORKLOAD;
        let kernels = sampled(distinct.into_values(), if is_hot { 4 } else { 1 }, index);
        faults.extend(kernels.into_iter().flat_map(|kernel| faults_of(&compiler, kernel, is_hot)));
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}
