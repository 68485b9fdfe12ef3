//! Values that random data never holds.

use oxidnn::*;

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
fn a_mean_that_ignores_nan_divides_by_the_count_of_the_rest() -> Result<()> {
    let device = Device::auto()?;
    let x = Tensor::from_slice(&device, &[2, 3], &[1.0, NAN, 5.0, NAN, NAN, NAN])?;
    let mean = Reduce::new(x.desc(), &[1], ReduceOp::Mean)?.nan_mode(NanMode::Ignore).forward()?;
    let mut y = Tensor::from_slice(&device, &[2, 1], &[0.0f32; 2])?;
    Plan::new(&device, &mean, &PlanOptions::new())?.run(Args::new().input("x", &x).output("y", &mut y))?;
    assert_eq!(text(&y)?, "[3.0, NaN]");
    Ok(())
}

#[test]
fn a_class_out_of_range_shows_in_the_multi_margin_loss_without_a_look_at_the_status() -> Result<()> {
    let device = Device::auto()?;
    let x = Tensor::from_slice(&device, &[2, 2], &[0.0f32, 1.0, 0.0, 1.0])?;
    let target = Tensor::from_slice(&device, &[2], &[0, 2])?;
    let loss = MultiMarginLoss::new(x.desc(), target.desc(), LossReduction::None)?.forward()?;
    let mut y = Tensor::from_slice(&device, &[2], &[0.0f32; 2])?;
    let mut status = Tensor::from_slice(&device, &[1], &[0])?;
    let args = Args::new().input("x", &x).input("target", &target).output("y", &mut y).output("status", &mut status);
    Plan::new(&device, &loss, &PlanOptions::new())?.run(args)?;
    assert_eq!(text(&y)?, "[1.0, NaN]");
    Ok(())
}

/// A loss scaler that keeps finding infinities halves its scale without end. The right values are PyTorch's.
#[test]
fn adam_divides_by_a_subnormal_scale() -> Result<()> {
    let device = Device::auto()?;
    let vector = |values: &[f32]| Tensor::from_slice(&device, &[values.len()], values);
    let grad = vector(&[0.0, 1e-12, 1.0])?;
    let scale = vector(&[1e-42])?;
    let adam = Adam::new(grad.desc(), AdamForm::Adam)?.grad_scale(scale.desc()).step()?;
    for options in [PlanOptions::new(), PlanOptions::new().solver("reference")] {
        let [mut param, mut m, mut v] = [vector(&[1.0; 3])?, vector(&[0.0; 3])?, vector(&[0.0; 3])?];
        let args = Args::new().output("param", &mut param).output("exp_avg", &mut m).output("exp_avg_sq", &mut v);
        Plan::new(&device, &adam, &options)?.run(args.input("grad", &grad).input("grad_scale", &scale))?;
        assert_eq!([text(&param)?, text(&v)?], ["[1.0, 1.0, NaN]", "[0.0, inf, inf]"]);
    }
    Ok(())
}

/// The right values are PyTorch's.
#[test]
fn a_nan_reaches_the_ctc_loss_only_if_its_state_can_reach_the_end() -> Result<()> {
    let device = Device::auto()?;
    let labels = Tensor::from_slice(&device, &[1, 3], &[1, 2, 3])?;
    let [steps, count] = [Tensor::from_slice(&device, &[1], &[5])?, Tensor::from_slice(&device, &[1], &[3])?];
    for (step, class, expected) in [(1, 3, "NaN"), (4, 1, "3.599")] {
        let mut scores = [0.25f32.ln(); 20];
        scores[4 * step + class] = NAN;
        let x = Tensor::from_slice(&device, &[5, 1, 4], &scores)?;
        let ctc = CtcLoss::new(x.desc(), labels.desc(), steps.desc(), count.desc())?.input(CtcInput::LogProbabilities);
        for options in [PlanOptions::new(), PlanOptions::new().solver("reference")] {
            let mut y = Tensor::zeros(&device, ctc.output_desc())?;
            let mut status = Tensor::from_slice(&device, &[1], &[0])?;
            let args = Args::new().input("x", &x).input("labels", &labels).input("input_lengths", &steps);
            let args = args.input("label_lengths", &count).output("y", &mut y).output("status", &mut status);
            Plan::new(&device, &ctc.forward()?, &options)?.run(args)?;
            assert_eq!(format!("{:.3}", y.to_vec::<f32>()?[0]), expected);
        }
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
        (oxidnn::pool(&x, &PoolOptions::new(PoolMode::Max, 1 << 29)).err(), "got 536870912"),
        (oxidnn::reduce(&x, &[3], ReduceOp::Sum).err(), "got 3"),
        (oxidnn::kth_value(&x, 2, 301).err(), "got 301"),
    ];
    for (error, ending) in errors {
        assert!(error.as_ref().is_some_and(|error| error.to_string().ends_with(ending)), "{error:?}");
    }
    Ok(())
}
