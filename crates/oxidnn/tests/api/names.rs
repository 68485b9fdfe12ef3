//! Programs name tensors and scalars in strings, so no compiler would notice if one changed.

use oxidnn::*;

/// Checks `INPUTS -> OUTPUTS; SCALARS`, and that a run takes them all.
#[track_caller]
fn check(operation: Result<Operation>, expected: &str) {
    let device = Device::auto().unwrap();
    let plan = Plan::new(&device, &operation.unwrap(), &PlanOptions::new()).unwrap();
    let inputs = plan.inputs();
    let outputs = plan.outputs();
    let sorted = |tensors: &[(&'static str, TensorDesc)]| {
        Vec::from_iter(std::collections::BTreeSet::from_iter(tensors.iter().map(|it| it.0))).join(" ")
    };
    let (tensors, scalars) = expected.split_once(';').unwrap_or((expected, ""));
    assert_eq!(format!("{} -> {}", sorted(&inputs), sorted(&outputs)), tensors);

    let zeros = |(name, desc): &(&'static str, TensorDesc)| (*name, Tensor::zeros(&device, desc).unwrap());
    let inputs = Vec::from_iter(inputs.iter().map(zeros));
    let mut outputs = Vec::from_iter(outputs.iter().map(zeros));
    let args = inputs.iter().fold(Args::new(), |args, (name, tensor)| args.input(name, tensor));
    let args = outputs.iter_mut().fold(args, |args, (name, tensor)| args.output(name, tensor));
    let args = scalars.split_whitespace().fold(args, |args, name| match name {
        "seed" | "offset" | "step" => args.integer(name, 1),
        _ => args.scalar(name, 0.5),
    });
    plan.run(args).unwrap();
}

fn floats(shape: &[usize]) -> TensorDesc {
    TensorDesc::new(DType::F32, shape).unwrap()
}

fn integers(shape: &[usize]) -> TensorDesc {
    TensorDesc::new(DType::I32, shape).unwrap()
}

#[test]
fn of_products() -> Result<()> {
    let x = &floats(&[2, 4, 6]);
    let channels = &floats(&[4]);
    let matrix = &floats(&[4, 4]);
    let conv = Conv::new(x, &floats(&[4, 4, 1]), &ConvOptions::new())?;
    check(conv.backward_data(), "dy w -> dx; alpha beta");
    check(conv.backward_weights(), "dy x -> dw; alpha beta");
    check(conv.backward_bias(), "dy -> db; alpha beta");
    let totals = [PostOp::Sum(*channels), PostOp::Mean(*channels), PostOp::Variance(*channels)];
    check(conv.backward_data_then(&totals), "dy w -> dx mean sum variance; alpha beta");
    let loading = conv.clone().input_scale(channels).input_bias(channels).input_activation(Activation::Elu(1.0));
    check(loading.forward(), "input_bias input_scale w x -> y; alpha beta input_activation_alpha");
    check(
        BatchNorm::new(x)?.saved_statistics(false).training_with_statistics(),
        "batch_mean batch_variance bias scale x -> y; epsilon",
    );
    let fused = conv.scale(channels).bias(channels).residual(x).activation(Activation::Elu(1.0));
    check(fused.forward(), "bias residual scale w x -> y; alpha beta residual_scale activation_alpha");
    check(Gemm::new(matrix, matrix)?.forward(), "a b -> c; alpha beta");
    check(Gemm::new(matrix, matrix)?.backward_a(), "b dc -> da; alpha beta");
    check(Gemm::new(matrix, matrix)?.backward_b(), "a dc -> db; alpha beta");

    let linear = Linear::new(matrix, matrix)?;
    let slope = PostOp::ActivationGradient(Activation::Gelu, *matrix);
    check(linear.backward_data_then(&[slope]), "activation_x dy w -> dx; alpha beta");
    check(linear.backward_weights(), "dy x -> dw; alpha beta");
    check(linear.backward_bias(), "dy -> db; alpha beta");
    let post_ops = [PostOp::Bias(*channels), PostOp::Save(*matrix), PostOp::Amax, PostOp::Bias(*channels)];
    let fused = post_ops.into_iter().try_fold(linear, Linear::then)?;
    check(fused.forward(), "bias bias.2 w x -> amax saved y; alpha beta");

    let tokens = &floats(&[2, 1, 4, 4]);
    let attention = Attention::new(tokens, tokens, tokens)?;
    check(attention.forward(), "k q v -> y; scale");
    let with_extras = attention.clone().max_score(true).dropout(0.1)?.device_counter()?;
    check(with_extras.forward(), "counter k q v -> max_score y; scale rate seed offset");
    let one = &TensorDesc::new(DType::F32, &[1])?;
    check(attention.clone().input_scales(one, one, one).forward(), "k k_scale q q_scale v v_scale -> y; scale");
    let lengths = &TensorDesc::new(DType::I32, &[2])?;
    let attention = attention.query_lengths(lengths).key_lengths(lengths).mask(&matrix.with_dtype(DType::U8)?);
    let attention = attention.bias(matrix).bias_gradient(matrix).dropout(0.1)?;
    check(attention.training(), "bias k key_lengths mask q query_lengths v -> lse status y; scale rate seed offset");
    check(
        attention.backward(),
        "bias dy k key_lengths lse mask q query_lengths v y -> dbias dk dq dv status; scale rate seed offset",
    );

    let sequences = Sequences::uniform(SequenceLayout::TimeMajor, 2, 2)?;
    let rnn = Rnn::new(DType::F32, &sequences, &RnnOptions::new(RnnCell::Lstm, 2, 2).layers(2))?;
    let rnn = rnn.initial_state(true, true).final_state(true, true).dropout(0.5)?;
    check(rnn.inference(), "cx hx w x -> cy hy y");
    check(rnn.training(), "cx hx w x -> cy hy reserve y; seed");
    check(rnn.backward_data(), "dcy dhy dy reserve w -> dcx deltas dhx dx; seed");
    check(rnn.backward_weights(), "deltas reserve x -> dw");
    Ok(())
}

#[test]
fn of_normalisations() -> Result<()> {
    let x = &floats(&[2, 4, 6]);
    let channels = &floats(&[4]);
    let batch = BatchNorm::new(x)?.running_statistics(RunningStatistics::Update);
    let written = "running_mean running_variance saved_inv_std saved_mean y";
    check(batch.training(), &format!("bias scale x -> {written}; epsilon momentum"));
    check(batch.inference(), "bias running_mean running_variance scale x -> y; epsilon");
    check(batch.residual(x).backward(), "dy saved_inv_std saved_mean scale x -> dbias dresidual dscale dx");

    let group = Norm::group(x, 2)?.weight(channels).bias(channels).residual(x);
    check(group.forward(), "bias residual weight x -> y; epsilon");
    check(group.training(), "bias residual weight x -> mean rstd y; epsilon");
    check(group.backward(), "dy mean residual rstd weight x -> dbias dweight dx");

    let softmax = Softmax::new(x, 1)?;
    let lrn = Lrn::new(x, &LrnOptions::new(LrnMode::CrossChannel, 3))?;
    check(softmax.forward(), "x -> y; alpha beta");
    check(softmax.backward(), "dy y -> dx; alpha beta");
    check(lrn.forward(), "x -> y; alpha beta k");
    check(lrn.backward(), "dy x -> dx; alpha beta k");
    Ok(())
}

#[test]
fn of_element_wise_ops() -> Result<()> {
    let x = &floats(&[2, 4, 6]);
    let power = Activation::Power(1.0, 1.0, 1.0);
    check(power.forward(x, x), "x -> y; activation_alpha activation_beta activation_gamma");
    check(power.backward(x, x, x), "dy x -> dx");
    check(Binary::Add.forward(x, x, x), "a b -> c; alpha1 alpha2 beta");
    check(Operation::scale(x), " -> c; value");
    check(Operation::transform(x, x), "x -> y; alpha beta");
    check(Glu::new(x, 1, Activation::Silu)?.backward(), "dy x -> dx");
    check(Prelu::new(x, &floats(&[4]))?.backward(), "dy weight x -> dweight dx");
    check(Rope::new(x, x, x)?.backward(), "cos dy sin -> dx");
    let dropout = Dropout::new(x, 0.1)?.mask(DropoutMask::Stored).device_counter();
    check(dropout.forward(), "counter x -> mask y; rate seed offset");
    let adam = Adam::new(x, AdamForm::Adam)?.amsgrad(true);
    check(adam.step(), "grad -> exp_avg exp_avg_sq max_exp_avg_sq param; lr beta1 beta2 epsilon weight_decay step");
    Ok(())
}

#[test]
fn of_selections_and_losses() -> Result<()> {
    let x = &floats(&[2, 4, 6]);
    let scores = &floats(&[4, 6]);
    let each = &integers(&[4]);
    let pool = Pool::new(x, &PoolOptions::new(PoolMode::Max, 2))?.indices(&integers(&[2, 4, 3]), IndexMode::Window)?;
    check(pool.forward(), "x -> indices y");
    check(pool.backward(), "dy indices -> dx");
    check(Reduce::new(x, &[1], ReduceOp::Sum)?.forward(), "x -> y; alpha beta");
    check(KthValue::new(x, 1, 2)?.forward(), "x -> indices y");
    check(Cat::new(&[*x, *x], 0)?.backward(), "dy -> dx0 dx1");
    let pad = Pad::new(x, &[[1, 2]], PadMode::Constant(1.0))?;
    check(pad.forward(), "x -> y; value");
    check(pad.backward(), "dy -> dx");
    check(Resize::new(x, 9, ResizeMode::Linear)?.backward(), "dy -> dx");
    let indexing = GetItem::new(x, &Selection::new().slice(0, 0..2, 2).index(2, each))?;
    assert_eq!(indexing.output_desc().shape(), [1, 4, 4]);
    check(indexing.backward(), "dy index0 -> dx status");

    check(SoftMarginLoss::new(x, x, LossReduction::Sum)?.backward(), "dy target x -> dx");
    let margin = MultiMarginLoss::new(scores, each, LossReduction::Sum)?.weight(&floats(&[6]));
    check(margin.forward(), "target weight x -> status y; margin");
    check(margin.backward(), "dy target weight x -> dx status; margin");
    let ctc = CtcLoss::new(x, &integers(&[4, 1]), each, each)?;
    check(ctc.forward(), "input_lengths label_lengths labels x -> status y");
    check(ctc.forward_with_gradient(), "input_lengths label_lengths labels x -> dx status y");
    Ok(())
}
