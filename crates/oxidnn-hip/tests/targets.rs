//! Named and narrowed targets, and what device code sees of them.

use oxidnn_core::gpu::{Compiler, GpuInfo, Kernel, SourceFile};
use oxidnn_hip::{HipCompiler, Hiprtc, target_names};

fn target(name: &str) -> GpuInfo {
    oxidnn_hip::target(name).unwrap()
}

#[test]
fn what_users_store_has_these_keys() {
    let card = target("RX7900XTX");
    assert_eq!(card.kind(), "AMD Radeon RX 7900 XTX, gfx1100 x48");
    assert_eq!(card.kernel_folder(), "gfx1100");
    assert_eq!(card.without_matrix_instructions().kind(), card.kind());
    assert_eq!(card.narrowed_to(&target("gfx1030")).unwrap().kernel_folder(), "gfx1100-as-gfx1030");
    assert!(target_names().all(|name| HipCompiler::new(target(&name)).is_ok()));
}

#[test]
fn a_target_that_needs_more_than_the_gpu_has_is_refused() {
    let refusal = |gpu, name| target(gpu).narrowed_to(&target(name)).unwrap_err().to_string();
    assert!(refusal("mi300x", "gfx950").contains("160 KiB of shared memory for a block (it has 64)"));
    assert!(refusal("mi300x", "gfx1030").contains("warps of 32 threads"));
}

#[test]
fn device_code_sees_the_wave_that_solvers_see() {
    static SOURCE: SourceFile = SourceFile {
        name: "wave.cu",
        text: "#include \"prelude.cuh\"\nstatic_assert(WARP == EXPECTED);\nKERNEL(nothing, int, params) {}",
        includes: &[],
    };
    match Hiprtc::find() {
        Ok(_) => {}
        Err(why) if std::env::var_os("OXIDNN_HIPRTC").is_none() => return oxidnn_check::skip("AMD's waves", &why),
        Err(why) => panic!("{why}"),
    }
    for gpu in ["gfx90a", "gfx942", "gfx1030", "gfx1100"].map(target) {
        let kernel = Kernel::new::<i32>(&SOURCE, "nothing", 64).number("EXPECTED", gpu.warp);
        HipCompiler::new(gpu).unwrap().compile(&kernel).unwrap();
    }
}
