//! Pooling and reductions on the values that random data never holds.

use oxidnn::{
    Args, DType, Device, NanMode, Plan, PlanOptions, PoolMode, PoolOptions, Reduce, ReduceOp, Result, Tensor,
};

const NAN: f32 = f32::NAN;
const LOWEST: f32 = f32::NEG_INFINITY;

/// As text, since a NaN equals nothing.
fn text(tensor: &Tensor) -> Result<String> {
    Ok(format!("{:?}", tensor.to_vec::<f32>()?))
}

#[test]
fn a_pooled_maximum_keeps_a_nan_and_never_names_the_padding() -> Result<()> {
    let x = Tensor::from_slice(&Device::auto()?, &[1, 1, 6], &[LOWEST, LOWEST, NAN, 1.0, 2.0, 2.0])?;
    let (y, indices) = oxidnn::pool_with_indices(&x, &PoolOptions::new(PoolMode::Max, 3).stride(2).padding(1))?;
    assert_eq!((text(&y)?.as_str(), indices.to_vec::<u8>()?), ("[-inf, NaN, 2.0]", vec![1, 1, 1]));
    Ok(())
}

#[test]
fn a_reduction_keeps_or_ignores_a_nan() -> Result<()> {
    let device = Device::auto()?;
    let mut values = vec![1.0; 1000];
    (values[300], values[301], values[700]) = (NAN, -2.0, NAN);
    let x = Tensor::from_slice(&device, &[1000], &values)?;
    for (nans, sum, smallest, place) in
        [(NanMode::Propagate, "[NaN]", "[NaN]", 300), (NanMode::Ignore, "[995.0]", "[-2.0]", 301)]
    {
        let [total, least] =
            [ReduceOp::Sum, ReduceOp::Min].map(|op| Reduce::new(x.desc(), &[0], op).map(|it| it.nan_mode(nans)));
        let mut y = Tensor::from_slice(&device, &[1], &[0.0f32])?;
        let mut indices = Tensor::zeros(&device, &oxidnn::TensorDesc::new(DType::I32, &[1])?)?;
        Plan::new(&device, &total?.forward()?, &PlanOptions::new())?
            .run(Args::new().input("x", &x).output("y", &mut y))?;
        assert_eq!(text(&y)?, sum);
        let plan = Plan::new(&device, &least?.indices(indices.desc())?.forward()?, &PlanOptions::new())?;
        plan.run(Args::new().input("x", &x).output("y", &mut y).output("indices", &mut indices))?;
        assert_eq!((text(&y)?.as_str(), indices.to_vec::<i32>()?), (smallest, vec![place]));
    }
    Ok(())
}

#[test]
fn bad_shapes_are_errors_that_name_the_value() -> Result<()> {
    let x = Tensor::from_slice(&Device::auto()?, &[1, 1, 300], &[0.0f32; 300])?;
    let pool = oxidnn::Pool::new(x.desc(), &PoolOptions::global(PoolMode::Max))?;
    let bytes = oxidnn::TensorDesc::new(DType::U8, &[1, 1, 1])?;
    let errors = [
        (pool.indices(&bytes, oxidnn::IndexMode::Window).err(), "at most 255, got 300"),
        (oxidnn::pool(&x, &PoolOptions::new(PoolMode::Max, 301)).err(), "got 301"),
        (oxidnn::reduce(&x, &[3], ReduceOp::Sum).err(), "got 3"),
        (oxidnn::kth_value(&x, 2, 301).err(), "got 301"),
    ];
    for (error, ending) in errors {
        assert!(error.as_ref().is_some_and(|error| error.to_string().ends_with(ending)), "{error:?}");
    }
    Ok(())
}
