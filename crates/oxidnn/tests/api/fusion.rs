//! Fusion plans against the same ops run one by one, on the GPU if there is one.

use oxidnn::*;

fn device() -> Device {
    Device::auto().unwrap()
}

/// Values between `low` and `low + 2`.
fn tensor(shape: &[usize], low: f32) -> Tensor {
    let values = (0..shape.iter().product()).map(|i: usize| low + ((i + 3) * (i + shape.len()) % 17) as f32 / 8.0);
    Tensor::from_slice(&device(), shape, &Vec::from_iter(values)).unwrap()
}

#[track_caller]
fn assert_close(ours: &Tensor, expected: &Tensor) {
    assert_eq!(ours.shape(), expected.shape());
    for (ours, expected) in ours.to_vec::<f32>().unwrap().into_iter().zip(expected.to_vec::<f32>().unwrap()) {
        assert!((ours - expected).abs() <= 1e-4 * (1.0 + expected.abs()), "{ours} is not {expected}");
    }
}

fn plan(chain: &Fusion) -> FusionPlan {
    FusionPlan::new(&device(), chain, &PlanOptions::new()).unwrap()
}

#[test]
fn a_whole_convolution_chain_is_fused_with_or_without_constants() -> Result<()> {
    let x = tensor(&[2, 3, 5, 5], -1.0);
    let w = tensor(&[4, 3, 3, 3], -1.0);
    let bias = tensor(&[4], -1.0);
    let residual = tensor(&[2, 4, 3, 3], -1.0);
    let options = ConvOptions::new();
    for shape in [&[4][..], &[1, 4, 3, 3]] {
        let [scale, shift, mean, variance] = [-0.5, -1.0, -1.5, 0.5].map(|low| tensor(shape, low));
        let sums = conv_fused(&x, &w, &options, Epilogue::new().bias(&bias))?;
        let normal = batch_norm_inference(&sums, &scale, &shift, &mean, &variance, 0.25)?;
        let expected = activate(&binary(&normal, &residual, Binary::Add)?, Activation::LeakyRelu(0.5))?;

        let chain = Fusion::new(x.desc()).conv(w.desc(), &options)?.bias(bias.desc())?;
        let chain = chain.batch_norm_inference(|norm| norm.per_activation(shape.len() > 1).epsilon(0.25))?;
        let chain = chain.residual(residual.desc())?.activation(Activation::LeakyRelu(0.125))?;
        let weights = || {
            let args = Args::new().input("w", &w).input("bias", &bias).input("norm_scale", &scale);
            args.input("norm_bias", &shift).input("running_mean", &mean).input("running_variance", &variance)
        };
        let varying = plan(&chain);
        let args = weights().input("x", &x).input("residual", &residual).scalar("activation_alpha", 0.5);
        assert_close(&varying.evaluate(args)?, &expected);

        let constant =
            FusionPlan::with_constants(&device(), &chain, weights(), &PlanOptions::new().workspace_limit(0))?;
        let args = || Args::new().input("x", &x).input("residual", &residual).scalar("activation_alpha", 0.5);
        assert_close(&constant.evaluate(args())?, &expected);
        assert!(varying.is_fused() && constant.is_fused());
        assert!(constant.evaluate(args().scalar("epsilon", 1.0)).unwrap_err().to_string().ends_with("got epsilon"));
    }
    Ok(())
}

#[test]
fn training_with_an_activation_and_its_gradient_are_fused() -> Result<()> {
    let x = tensor(&[3, 2, 4], -1.0);
    let dy = tensor(&[3, 2, 4], -0.5);
    let scale = tensor(&[2], 0.5);
    let bias = tensor(&[2], -1.0);
    let (normal, mean, inv_std) = batch_norm_training(&x, &scale, &bias, None, 1e-5)?;
    let expected =
        batch_norm_backward(&activate_backward(&dy, &normal, Activation::Silu)?, &x, &scale, &mean, &inv_std)?;
    let affine = || Args::new().input("norm_scale", &scale).input("norm_bias", &bias);
    let [mut saved_mean, mut saved_inv_std, mut dscale, mut dbias] = [(); 4].map(|()| tensor(&[2], 0.0));

    let forward = plan(&Fusion::new(x.desc()).batch_norm_training(|norm| norm)?.activation(Activation::Silu)?);
    let args =
        affine().input("x", &x).output("saved_mean", &mut saved_mean).output("saved_inv_std", &mut saved_inv_std);
    assert_close(&forward.evaluate(args)?, &activate(&normal, Activation::Silu)?);

    let backward =
        plan(&Fusion::new(dy.desc()).batch_norm_backward(x.desc(), |norm| norm.activation(Activation::Silu))?);
    let args = affine()
        .input("x", &dy)
        .input("norm_x", &x)
        .input("saved_mean", &saved_mean)
        .input("saved_inv_std", &saved_inv_std);
    let dx = backward.evaluate(args.output("norm_dscale", &mut dscale).output("norm_dbias", &mut dbias))?;
    [dx, dscale, dbias].iter().zip(&<[_; 3]>::from(expected)).for_each(|(ours, expected)| assert_close(ours, expected));
    assert!(forward.is_fused() && backward.is_fused());
    Ok(())
}

#[test]
fn any_other_chain_runs_as_a_sequence() -> Result<()> {
    let x = tensor(&[2, 3, 9], -1.0);
    let w = tensor(&[4, 3, 3], -1.0);
    let w2 = tensor(&[2, 4, 2], -1.0);
    let bias = tensor(&[3], -1.0);
    let bias2 = tensor(&[4], -1.0);
    let slope = tensor(&[2, 2, 6], -1.0);
    let options = ConvOptions::new();
    let as_channels = |bias: &Tensor| TensorDesc::new(DType::F32, &[bias.shape()[0], 1]);
    let first = activate(&binary(&x, bias.view(&as_channels(&bias)?, 0)?, Binary::Add)?, Activation::Tanh)?;
    let second = activate(&conv(&first, &w, &options)?, Activation::Relu)?;
    let third = conv(&binary(&second, bias2.view(&as_channels(&bias2)?, 0)?, Binary::Add)?, &w2, &options)?;
    let expected = activate_backward(&third, &slope, Activation::Sigmoid)?;

    let chain = Fusion::new(x.desc()).bias(bias.desc())?.activation(Activation::Tanh)?.conv(w.desc(), &options)?;
    let chain = chain.activation(Activation::Relu)?.bias(bias2.desc())?.conv(w2.desc(), &options)?;
    let chain = chain.activation_backward(Activation::Sigmoid, slope.desc())?;
    let constants = Args::new().input("w.2", &w2).input("bias", &bias);
    let plan = FusionPlan::with_constants(&device(), &chain, constants, &PlanOptions::new())?;
    assert!(!plan.is_fused());
    assert_eq!(plan.to_string().lines().count(), 4);

    let args = || Args::new().input("x", &x).input("w", &w).input("bias.2", &bias2).input("activation_x", &slope);
    assert_close(&plan.evaluate(args())?, &expected);
    let mut workspace = Tensor::zeros(&device(), &TensorDesc::new(DType::U8, &[plan.workspace_bytes()])?)?;
    assert_close(&plan.evaluate(args().workspace(&mut workspace))?, &expected);
    Ok(())
}

#[test]
fn linear_layers_and_norms_take_post_ops_under_the_names_of_the_chain() -> Result<()> {
    let x = tensor(&[2, 3, 4], -1.0);
    let w = tensor(&[6, 4], -1.0);
    let weight = tensor(&[4], 0.5);
    let shift = tensor(&[4], -1.0);
    let scale = tensor(&[2, 1, 4], -0.5);
    let bias = tensor(&[6], -1.0);
    let last = tensor(&[3], -1.5);
    let normal = binary(&binary(&rms_norm(&x, &weight, 0.25)?, &scale, Binary::Mul)?, &shift, Binary::Add)?;
    let sums = linear_fused(&normal, &w, Epilogue::new().bias(&bias))?;
    let gates = activate(sums.as_view().narrow(2, 3..6)?, Activation::Silu)?;
    let expected = binary(&binary(sums.as_view().narrow(2, 0..3)?, &gates, Binary::Mul)?, &last, Binary::Add)?;

    let chain = Fusion::new(x.desc()).norm(|x| Ok(Norm::rms(x, 2)?.weight(weight.desc())))?;
    let chain = chain.then(PostOp::Scale(*scale.desc()))?.bias(shift.desc())?;
    assert!(plan(&chain).is_fused());
    let chain = chain.linear(w.desc())?.bias(bias.desc())?.then(PostOp::Gate(Activation::Silu))?;
    let refusal = chain.clone().then(PostOp::Amax).unwrap_err().to_string();
    assert!(refusal.contains("nothing after a gate"), "{refusal}");

    let chain = chain.bias(last.desc())?;
    let plan = FusionPlan::with_constants(&device(), &chain, Args::new().input("w", &w), &PlanOptions::new())?;
    assert_eq!(plan.to_string().lines().count(), 3);
    let args = Args::new().input("x", &x).input("norm_scale", &weight).input("scale", &scale).input("bias", &shift);
    assert_close(
        &plan.evaluate(args.input("bias.2", &bias).input("bias.3", &last).scalar("epsilon", 0.25))?,
        &expected,
    );
    Ok(())
}

#[test]
fn bad_chains_and_arguments_are_refused_before_anything_is_written() -> Result<()> {
    let x = tensor(&[3, 2, 4], -1.0);
    let vector = tensor(&[2], 0.5);
    let start = || Fusion::new(x.desc());
    assert!(FusionPlan::new(&device(), &start(), &PlanOptions::new()).unwrap_err().to_string().contains("got 0 ops"));
    assert!(start().bias(tensor(&[4], 0.0).desc()).unwrap_err().to_string().starts_with("the shape of bias"));

    let chain = start()
        .batch_norm_training(|norm| norm.saved_statistics(false).running_statistics(RunningStatistics::Update))?;
    let plan = plan(&chain.bias(vector.desc())?);
    let [mut mean, mut variance] = [(); 2].map(|()| tensor(&[2], 0.5));
    let mut refusal = |args: Args| {
        let args = args.input("x", &x).input("norm_scale", &vector).input("norm_bias", &vector);
        plan.evaluate(args.output("running_mean", &mut mean).output("running_variance", &mut variance))
            .unwrap_err()
            .to_string()
    };
    assert_eq!(refusal(Args::new()), "bias must be given once, as an input, got nothing");
    assert!(refusal(Args::new().input("bias", &x)).starts_with("bias must be fp32 2 "));
    assert!(refusal(Args::new().input("bias", &vector).input("w", &x)).ends_with("got w"));
    assert_close(&mean, &vector);
    Ok(())
}
