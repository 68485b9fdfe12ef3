//! Reductions, post-ops after a norm, and the manual's recipes for 8-bit types, against values that are worked out here.

use oxidnn::*;

fn device() -> Device {
    Device::auto().unwrap()
}

fn tensor<T: Element>(shape: &[usize], values: &[T]) -> Tensor {
    Tensor::from_slice(&device(), shape, values).unwrap()
}

fn floats(shape: &[usize]) -> TensorDesc {
    TensorDesc::new(DType::F32, shape).unwrap()
}

/// Runs an operation, and returns a function that gives each of its outputs by name.
fn run(operation: &Operation, args: Args) -> Result<impl Fn(&str) -> Vec<f32> + use<>> {
    let plan = Plan::new(&device(), operation, &PlanOptions::new())?;
    let zeros = |(name, desc)| (name, Tensor::zeros(&device(), &desc).unwrap());
    let mut outputs = Vec::from_iter(operation.outputs().into_iter().map(zeros));
    plan.run(outputs.iter_mut().fold(args, |args, (name, tensor)| args.output(name, tensor)))?;
    Ok(move |name: &str| outputs.iter().find(|it| it.0 == name).unwrap().1.cast(DType::F32).unwrap().to_vec().unwrap())
}

#[track_caller]
fn assert_refused<T>(result: Result<T>, words: &str) {
    let message = result.err().expect("an error").to_string();
    assert!(message.contains(words), "{message}");
}

#[test]
fn padding_comes_after_a_prologue() -> Result<()> {
    let x = tensor(&[1, 1, 3], &[-4.0f32, 1.0, 2.0]);
    let w = tensor(&[1, 1, 3], &[1.0f32, 10.0, 100.0]);
    let (scale, bias) = (tensor(&[1], &[2.0f32]), tensor(&[1], &[4.0f32]));
    let layer = Conv::new(x.desc(), w.desc(), &ConvOptions::new().padding(1))?;
    let layer = layer.input_scale(scale.desc()).input_bias(bias.desc()).input_activation(Activation::LeakyRelu(0.5));
    let args = Args::new().input("x", &x).input("w", &w).input("input_scale", &scale).input("input_bias", &bias);
    // The input becomes [-2, 6, 8].
    assert_eq!(run(&layer.forward()?, args)?("y"), [580.0, 858.0, 86.0]);
    assert_refused(layer.backward_data(), "the pass with a prologue");
    assert_refused(layer.input_bias(&floats(&[2])).forward(), "the shape of input_bias");
    Ok(())
}

#[test]
fn batch_norm_takes_the_statistics_that_it_is_given() -> Result<()> {
    let x = tensor(&[2, 1], &[1.0f32, 5.0]);
    let [one, mean, variance] = [1.0f32, 3.0, 16.0].map(|value| tensor(&[1], &[value]));
    let norm = BatchNorm::new(x.desc())?.epsilon(0.0).momentum(0.5).running_statistics(RunningStatistics::Update);
    let args = Args::new().input("x", &x).input("scale", &one).input("bias", &one);
    let output =
        run(&norm.training_with_statistics()?, args.input("batch_mean", &mean).input("batch_variance", &variance))?;
    assert_eq!(output("y"), [0.5, 1.5]);
    assert_eq!([output("running_mean"), output("running_variance"), output("saved_inv_std")], [[1.5], [16.0], [0.25]]);
    Ok(())
}

#[test]
fn a_variance_survives_a_large_mean() -> Result<()> {
    let x = tensor(&[2, 1, 2], &[1.0f32, 2.0, 3.0, 6.0]);
    let w = tensor(&[2, 1, 1], &[1.0f32, -2.0]);
    let bias = tensor(&[2], &[1e6f32, 0.0]);
    let layer = Conv::new(x.desc(), w.desc(), &ConvOptions::new())?.bias(bias.desc());
    let totals = [PostOp::Mean(floats(&[2])), PostOp::Variance(floats(&[2])), PostOp::Sum(floats(&[2, 2, 1]))];
    let layer = totals.into_iter().try_fold(layer, Conv::then)?;
    let output = run(&layer.forward()?, Args::new().input("x", &x).input("w", &w).input("bias", &bias))?;
    assert_eq!(output("mean"), [1_000_003.0, -6.0]);
    assert_eq!(output("variance"), [3.5, 14.0]);
    assert_eq!(output("sum"), [2_000_003.0, -6.0, 2_000_009.0, -18.0]);
    Ok(())
}

#[test]
fn a_data_gradient_gives_the_gradient_of_the_bias_before_it() -> Result<()> {
    let dy = tensor(&[2, 1], &[1.0f32, 10.0]);
    let w = tensor(&[1, 2], &[2.0f32, 3.0]);
    let before_relu = tensor(&[2, 2], &[1.0f32, 1.0, -1.0, 1.0]);
    let post_ops = [PostOp::ActivationGradient(Activation::Relu, floats(&[2, 2])), PostOp::Sum(floats(&[2]))];
    let operation = Linear::new(&floats(&[2, 2]), w.desc())?.backward_data_then(&post_ops)?;
    let output = run(&operation, Args::new().input("dy", &dy).input("w", &w).input("activation_x", &before_relu))?;
    assert_eq!((output("dx"), output("sum")), (vec![2.0, 3.0, 0.0, 30.0], vec![2.0, 33.0]));
    Ok(())
}

#[test]
fn a_norm_applies_its_list_in_order() -> Result<()> {
    let x = tensor(&[2, 2], &[1.0f32, 3.0, 10.0, 2.0]);
    let scale = tensor(&[2, 1], &[2.0f32, 3.0]);
    let bias = tensor(&[2], &[1.0f32, -1.0]);
    let list = [
        PostOp::Scale(*scale.desc()),
        PostOp::Bias(*bias.desc()),
        PostOp::Save(*x.desc()),
        PostOp::Activation(Activation::LeakyRelu(0.5)),
        PostOp::Residual(*x.desc()),
    ];
    let norm = list.into_iter().try_fold(Norm::layer(x.desc(), 1)?.epsilon(0.0), Norm::then)?;
    let args = Args::new().input("x", &x).input("scale", &scale).input("bias.2", &bias).input("residual.2", &x);
    let output = run(&norm.forward()?, args.scalar("residual_scale", 2.0))?;
    assert_eq!(output("saved"), [-1.0, 1.0, 4.0, -4.0]);
    assert_eq!(output("y"), [1.5, 7.0, 24.0, 2.0]);

    assert_refused(norm.backward(), "without a scale or an activation");
    assert_refused(norm.then(PostOp::Bias(*bias.desc())), "at most 3, got 4");
    assert_refused(norm.then(PostOp::Amax), "a norm's post-op must be");
    Ok(())
}

#[test]
fn int8_with_zero_points_is_exact_at_the_padding_too() -> Result<()> {
    const INPUT_ZERO: i8 = -128;
    const OUTPUT_ZERO: f32 = -5.0;
    let values = [-128i8, -100, 127, 0, 55, -7];
    let taps = [3i8, -2, 5];
    let [x, w] = [tensor(&[2, 1, 3], &values), tensor(&[1, 1, 3], &taps)];
    let [scale, bias, zero] = [0.125, 4.0, OUTPUT_ZERO].map(|value| tensor(&[1], &[value]));
    let options = ConvOptions::new().padding(1);

    let flat = tensor(&[1, 1, 3], &[INPUT_ZERO; 3]);
    let once = Conv::new(flat.desc(), w.desc(), &options)?
        .scale(scale.desc())
        .bias(bias.desc())
        .output(&floats(&[1, 1, 3]))?;
    let args = || Args::new().input("w", &w).input("scale", &scale);
    let offsets = run(&once.forward()?, args().input("x", &flat).input("bias", &bias).scalar("alpha", -1.0))?("y");
    let offsets = tensor(&[1, 1, 3], &offsets);

    let layer = Conv::new(x.desc(), w.desc(), &options)?.scale(scale.desc()).bias(offsets.desc()).output(x.desc())?;
    let layer = layer.activation(Activation::Relu).then(PostOp::Bias(*zero.desc()))?;
    let y = run(&layer.forward()?, args().input("x", &x).input("bias", &offsets).input("bias.2", &zero))?("y");

    let real = |image: usize, at: usize| {
        if (1..=3).contains(&at) { f32::from(values[3 * image + at - 1]) - f32::from(INPUT_ZERO) } else { 0.0 }
    };
    let expected = |index: usize| {
        let sum: f32 = (0..3).map(|tap| real(index / 3, index % 3 + tap) * f32::from(taps[tap])).sum();
        ((0.125 * sum + 4.0).max(0.0) + OUTPUT_ZERO).round_ties_even().min(127.0)
    };
    assert_eq!(y, Vec::from_iter((0..6).map(expected)));
    assert!(y.contains(&127.0) && y.contains(&OUTPUT_ZERO));
    Ok(())
}

#[test]
fn each_fp8_operand_keeps_its_own_type() -> Result<()> {
    // The first is beyond e4m3, and e5m2 has too few bits for 1.125.
    let a = tensor(&[2, 2], &[1024.0f32, 1.0, -2.0, 0.5]).cast(DType::F8E5M2)?;
    let b = tensor(&[2, 2], &[1.125f32, 0.0, 4.0, 3.0]).cast(DType::F8E4M3)?;
    let by_row = tensor(&[2, 1], &[0.5f32, 2.0]);
    let by_column = tensor(&[2], &[1.0f32, 10.0]);
    let list = [PostOp::Scale(*by_row.desc()), PostOp::Scale(*by_column.desc()), PostOp::Amax];
    let product = list.into_iter().try_fold(Gemm::new(a.desc(), b.desc())?, Gemm::then)?.output(&floats(&[2, 2]))?;
    let args = Args::new().input("a", &a).input("b", &b).input("scale", &by_row).input("scale.2", &by_column);
    let output = run(&product.forward()?, args)?;
    assert_eq!((output("c"), output("amax")), (vec![578.0, 15.0, -0.5, 30.0], vec![578.0]));
    Ok(())
}

#[test]
fn bad_lists_types_and_scales_are_named() -> Result<()> {
    let matrix = |dtype| TensorDesc::new(dtype, &[4, 4]).unwrap();
    let forward = |x, w, list: &[PostOp]| {
        list.iter().copied().try_fold(Linear::new(&matrix(x), &matrix(w))?, Linear::then)?.forward()
    };
    let fp8 = |list: &[PostOp]| forward(DType::F8E4M3, DType::F8E5M2, list);
    assert_refused(forward(DType::F8E4M3, DType::I8, &[]), "the type of w must be e4m3 or e5m2");
    assert_refused(forward(DType::I8, DType::F8E4M3, &[]), "the type of w must be that of x, int8");
    assert_refused(forward(DType::U8, DType::U8, &[]), "the type of x must be");
    assert_refused(fp8(&[PostOp::Scale(floats(&[3]))]), "the shape of scale");
    assert_refused(fp8(&[PostOp::Scale(matrix(DType::I8))]), "the type of scale");
    assert_refused(fp8(&[PostOp::Sum(floats(&[2, 4]))]), "the shape of sum");
    assert_refused(fp8(&[PostOp::Sum(floats(&[4])), PostOp::Amax]), "come last");

    let layer = Linear::new(&matrix(DType::F8E4M3), &matrix(DType::F8E4M3))?.output(&matrix(DType::F8E4M3))?;
    assert_refused(layer.backward_weights(), "fp32, fp16 or bf16 in this pass");
    assert_refused(layer.then(PostOp::Mean(floats(&[4])))?.forward(), "with the post-op mean");
    Ok(())
}
