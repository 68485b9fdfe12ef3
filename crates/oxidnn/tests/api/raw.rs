//! What front ends use: solutions without plans, runs on bare addresses, and a stream's copies.

use std::ffi::c_void;
use std::ptr::null_mut;

use oxidnn::embed::{self, RunRaw};
use oxidnn::{
    Activation, Args, Conv, ConvOptions, Device, Fusion, FusionPlan, Plan, PlanOptions, Result, Tensor, View,
};

fn address(tensor: &Tensor) -> *mut c_void {
    View::from(tensor).as_raw().cast_mut()
}

fn x_w_y(device: &Device) -> Result<[Tensor; 3]> {
    let line = |values: &[f32]| Tensor::from_slice(device, &[1, 1, values.len()], values);
    Ok([line(&[1.0, -2.0, 3.0])?, line(&[1.0, 10.0])?, line(&[0.0; 2])?])
}

#[test]
fn a_listed_solution_is_planned_by_its_name_and_runs_on_addresses() -> Result<()> {
    let device = Device::auto()?;
    let [x, w, y] = x_w_y(&device)?;
    let operation = Conv::new(x.desc(), w.desc(), &ConvOptions::new())?.forward()?;
    let solution = operation.solutions(&device).into_iter().rfind(|it| it.workspace_bytes() == 0).unwrap();
    let options = PlanOptions::new().solver(solution.to_string());
    let plan = Plan::new(&device, &operation, &options)?;
    assert_eq!(plan.solution().to_string(), solution.to_string());
    assert_eq!(operation.choose(&device, &options)?.solver_id(), solution.solver_id());

    let args = Args::new().scalar("alpha", 2.0);
    let tensors = [&x, &w, &y].map(address);
    // SAFETY: the operation's inputs and output, on the stream that made them.
    unsafe {
        assert!(plan.run_raw(&args, &tensors[..2], null_mut()).is_err());
        assert!(!device.stream().time(|| plan.run_raw(&args, &tensors, null_mut()))?.is_zero());
    }
    assert_eq!(y.to_vec::<f32>()?, [-38.0, 56.0]);
    Ok(())
}

#[test]
fn a_chain_with_constants_runs_on_addresses() -> Result<()> {
    let device = Device::auto()?;
    let [x, w, y] = x_w_y(&device)?;
    let chain = Fusion::new(x.desc()).activation(Activation::LeakyRelu(0.0))?.conv(w.desc(), &ConvOptions::new())?;
    let plan = FusionPlan::with_constants(&device, &chain, Args::new().input("w", &w), &PlanOptions::new())?;
    assert_eq!([plan.inputs(), plan.outputs()], [[("x", *x.desc())], [("y", *y.desc())]]);

    let workspace = Tensor::from_slice(&device, &[plan.workspace_bytes()], &vec![0u8; plan.workspace_bytes()])?;
    let args = Args::new().scalar("activation_alpha", 0.5);
    let mut result = [0f32; 2];
    // SAFETY: the plan's input, output and workspace; and `result` has the size of `y`, and outlives the wait.
    unsafe {
        plan.run_raw(&args, &[&x, &y].map(address), address(&workspace))?;
        embed::copy(device.stream(), result.as_mut_ptr().cast(), address(&y), size_of_val(&result))?;
        device.synchronize()?;
    }
    assert_eq!(result, [-9.0, 29.0]);
    Ok(())
}
