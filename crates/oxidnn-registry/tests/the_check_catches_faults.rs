//! The check is only worth something if it fails when it should. Here real solutions are sabotaged in small ways.

use std::sync::Arc;

use oxidnn_check::{Reference, Trial, gpu_or_skip};
use oxidnn_core::Result;
use oxidnn_core::cost::Cost;
use oxidnn_core::device::{Address, Device, DeviceOptions, Stream};
use oxidnn_core::plan::{Call, Case, Plan, PlanOptions, Solution};
use oxidnn_core::tensor::{DType, TensorDesc};
use oxidnn_matmul::conv::{ConvOptions, ConvProblem, Layer, Pass};
use oxidnn_matmul::post_ops::PostOps;

/// Runs the real solution through `sabotage`.
struct Sabotaged {
    real: Arc<dyn Solution>,
    sabotage: fn(&Call, &dyn Fn()),
}

impl Solution for Sabotaged {
    fn config(&self) -> String {
        "sabotaged".into()
    }

    fn cost(&self) -> Cost {
        Cost::ZERO
    }

    fn workspace(&self) -> usize {
        self.real.workspace()
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        // SAFETY: the caller's promise.
        (self.sabotage)(call, &|| unsafe { self.real.run(call) }.unwrap());
        Ok(())
    }
}

fn read(call: &Call, from: Address, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    // SAFETY: every use below stays inside a tensor or its guard bands.
    unsafe { call.stream.download(&mut bytes, from) }.unwrap();
    bytes
}

fn write(call: &Call, to: Address, bytes: &[u8]) {
    // SAFETY: every use below stays inside a tensor or its guard bands.
    unsafe { call.stream.upload(to, bytes) }.unwrap();
}

/// Expects the honest run to pass, and the sabotaged one to fail with `words`, on the CPU and on a GPU if there is one.
fn assert_caught(case: &Case, words: &str, sabotage: fn(&Call, &dyn Fn())) {
    let cpu = Device::cpu(&DeviceOptions::default()).unwrap();
    for device in [cpu].into_iter().chain(gpu_or_skip("sabotage on a GPU")) {
        let fault_of = |plan: &Plan| {
            let mut trial = Trial::new(case, &Stream::new(&device).unwrap(), 1).unwrap();
            let answers = trial.answers(Reference::Gpu).unwrap();
            trial.run(plan, false).unwrap();
            trial.verify(&answers).unwrap().fault
        };
        let honest = Plan::new(&case.problem, &device, &PlanOptions::default()).unwrap();
        assert_eq!(fault_of(&honest), None);

        let solution = Arc::new(Sabotaged { real: honest.candidate().solution().clone(), sabotage });
        // SAFETY: a sabotage writes only to the trial's tensors and to their guard bands.
        let sabotaged = Plan::load(&device, unsafe { honest.candidate().with_solution(solution) }).unwrap();
        let fault = fault_of(&sabotaged).expect("the sabotage passed the check");
        assert!(fault.contains(words), "{fault}");
    }
}

/// Its fp32 output is 2 x 8 x 20 x 20, in rows of 21.
fn small_layer() -> Case {
    let desc = |shape: &[usize]| TensorDesc::new(DType::F32, shape).unwrap();
    let layer = Layer::new(&desc(&[2, 16, 22, 22]), &desc(&[8, 16, 3, 3]), &ConvOptions::new()).unwrap();
    let y = TensorDesc::strided(DType::F32, &[2, 8, 20, 20], &[3360, 420, 21, 1]).unwrap();
    Case::new(ConvProblem::new(layer.with_output(&y).unwrap(), Pass::Forward, PostOps::NONE, false).unwrap())
}

/// The byte offset of y[1, 2, 3, 4].
const ELEMENT: usize = 4 * (3360 + 2 * 420 + 3 * 21 + 4);

#[test]
fn one_element_that_is_wrong_in_the_fourth_digit() {
    assert_caught(&small_layer(), "1 of 6400 elements are wrong: y[1, 2, 3, 4]", |call, run| {
        run();
        let at = call.tensor("y").plus(ELEMENT);
        let value = f32::from_ne_bytes(read(call, at, 4).try_into().unwrap());
        write(call, at, &(value + 1e-4).to_ne_bytes());
    });
}

#[test]
fn one_unwritten_element() {
    assert_caught(&small_layer(), "y[1, 2, 3, 4] is NaN or was never written", |call, run| {
        let before = read(call, call.tensor("y").plus(ELEMENT), 4);
        run();
        write(call, call.tensor("y").plus(ELEMENT), &before);
    });
}

#[test]
fn one_write_out_of_bounds() {
    assert_caught(&small_layer(), "y was written out of bounds, 0 bytes past its end", |call, run| {
        run();
        write(call, call.tensor("y").plus(4 * (2 * 3360 - 1)), &[0; 4]);
    });
    assert_caught(&small_layer(), "x was written out of bounds, 1 bytes before its start", |call, run| {
        run();
        write(call, Address(call.tensor("x").0 - 1), &[0]);
    });
    assert_caught(&small_layer(), "y was written out of bounds, in a gap, at byte 80", |call, run| {
        run();
        write(call, call.tensor("y").plus(80), &[0; 4]);
    });
}

#[test]
fn one_tile_left_out_of_a_million_term_sum() {
    for dtype in [DType::F32, DType::F16] {
        let x = TensorDesc::new(dtype, &[1, 32, 1 << 20]).unwrap();
        let dw = TensorDesc::new(dtype, &[1, 32, 1]).unwrap();
        let layer = Layer::new(&x, &dw, &ConvOptions::new()).unwrap();
        let case = Case::new(ConvProblem::new(layer, Pass::BackwardWeights, PostOps::NONE, false).unwrap());
        // 128 bytes of dy are 32 or 64 of the terms.
        assert_caught(&case, "elements are wrong: dw[0, ", |call, run| {
            let tile = call.tensor("dy").plus(128 * 1000);
            let kept = read(call, tile, 128);
            write(call, tile, &[0; 128]);
            run();
            write(call, tile, &kept);
        });
    }
}
