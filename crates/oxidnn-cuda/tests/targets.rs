//! Named and narrowed targets, and what device code sees of them.

use oxidnn_core::gpu::{Compiler, Feature, GpuInfo, Kernel, MatrixShape, SourceFile};
use oxidnn_core::plan::Decline;
use oxidnn_core::tensor::DType;
use oxidnn_cuda::{CudaCompiler, Nvrtc, target_names};

fn target(name: &str) -> GpuInfo {
    oxidnn_cuda::target(name).unwrap()
}

fn h100_as(name: &str) -> GpuInfo {
    target("h100").narrowed_to(&target(name)).unwrap()
}

#[test]
fn what_users_have_stored_keeps_its_keys() {
    let h100 = target("H100");
    assert_eq!(h100.kind(), "NVIDIA H100 80GB HBM3, sm_90 x132");
    assert_eq!(h100.to_string(), "NVIDIA H100 80GB HBM3, sm_90, 132 SMs");
    assert_eq!(h100.kernel_folder(), "sm_90a");
    assert_eq!(target("a100").kind(), "NVIDIA A100-SXM4-80GB, sm_80 x108");
    assert_eq!(["a100", "b200", "sm_120"].map(|name| target(name).kernel_folder()), ["sm_80", "sm_100", "sm_120"]);
    assert_eq!(h100_as("sm_90"), h100, "narrowing to its own architecture changes nothing");
}

#[test]
fn a_narrowed_gpu_has_the_targets_limits_and_keys_of_its_own() {
    let narrowed = h100_as("rtx4090");
    assert_eq!(narrowed.kind(), "NVIDIA H100 80GB HBM3, sm_90 x132 as sm_89");
    assert_eq!(narrowed.kernel_folder(), "sm_90a-as-sm_89");
    assert_eq!([narrowed.sms, narrowed.shared_bytes, narrowed.cluster_blocks], [132, 99 << 10, 1]);

    let decline = Decline::unless_features(&narrowed, &[Feature::AsyncCopy, Feature::Tma]).unwrap_err();
    assert_eq!(decline.to_string(), "needs TMA, which sm_89 lacks");
    let decline = Decline::unless_instruction(&h100_as("t4"), MatrixShape::M16N8K16, DType::F16).unwrap_err();
    assert_eq!(decline.to_string(), "needs an m16n8k16 matrix instruction for fp16, which sm_75 lacks");
    let wgmma = MatrixShape { m: 64, n: 96, k: 16 };
    assert!(target("h100").matrix_instruction(wgmma, DType::BF16).is_some());
    assert!(h100_as("sm_120").matrix_instruction(wgmma, DType::BF16).is_none());
}

#[test]
fn a_target_that_needs_more_than_the_gpu_has_is_refused() {
    let refusal = |gpu, name| target(gpu).narrowed_to(&target(name)).unwrap_err().to_string();
    assert!(refusal("rtx4090", "sm_80").contains("lacks 163 KiB of shared memory for a block (it has 99)"));
    assert!(refusal("b200", "sm_90").contains("lacks wgmma"));
    assert!(refusal("a100", "sm_120").contains("TMA"));
}

/// Whether NVRTC is there. If `OXIDNN_NVRTC` names it, it must be.
fn has_nvrtc() -> bool {
    match Nvrtc::any() {
        Ok(_) => return true,
        Err(why) if std::env::var_os("OXIDNN_NVRTC").is_none() => oxidnn_check::skip("compiling for each target", &why),
        Err(why) => panic!("{why}"),
    }
    false
}

/// `AsyncCopy` is `HAS_ASYNC_COPY`.
fn macro_name(feature: Feature) -> String {
    let word_start = |letter: char| letter.is_uppercase().then_some('_');
    let name = format!("{feature:?}");
    "HAS".chars().chain(name.chars().flat_map(|it| word_start(it).into_iter().chain(it.to_uppercase()))).collect()
}

#[test]
fn device_code_sees_the_features_that_solvers_see() {
    static SOURCE: SourceFile = SourceFile {
        name: "features.cu",
        text: "#include \"prelude.cuh\"\nASSERTIONS\nKERNEL(nothing, int, params) {}",
        includes: &[],
    };
    if !has_nvrtc() {
        return;
    }
    for name in target_names().filter(|name| name.starts_with("sm_")) {
        // An H100 can stand in for each, so this needs no compiler that knows them all.
        let gpu = h100_as(&name);
        let has_mma = gpu.matrix_instruction(MatrixShape::M16N8K16, DType::BF16).is_some();
        let features = Feature::ALL.iter().map(|&feature| (macro_name(feature), gpu.has(feature)));
        let assertion = |(name, has)| format!("static_assert({name} == {has}, \"{name}\");");
        let assertions = String::from_iter(features.chain([("HAS_MMA_M16N8K16".into(), has_mma)]).map(assertion));
        let kernel = Kernel::new::<i32>(&SOURCE, "nothing", 32).text("ASSERTIONS", assertions);
        CudaCompiler::new(gpu).unwrap().compile(&kernel).unwrap_or_else(|why| panic!("{name}: {why}"));
    }
}

#[test]
fn a_narrowed_gpu_refuses_a_kernel_that_needs_more() {
    static SOURCE: SourceFile = SourceFile {
        name: "needs_tma.cu",
        text: "#include \"tma.cuh\"\nKERNEL(nothing, int, params) {}",
        includes: &[],
    };
    if !has_nvrtc() {
        return;
    }
    let compile = |name| CudaCompiler::new(h100_as(name)).unwrap().compile(&Kernel::new::<i32>(&SOURCE, "nothing", 32));
    compile("sm_120").unwrap();
    assert!(compile("sm_89").unwrap_err().to_string().contains("the target has no TMA"));
}
