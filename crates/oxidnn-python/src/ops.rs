//! Each op's builder, driven by a request. An op is named `LAYER.PASS`.

use oxidnn::{
    BatchNorm, Conv, ConvOptions, CtcInput, CtcLoss, DType, Dropout, Glu, Norm, Operation, Pool, PoolOptions, Rnn,
    RnnOptions, RnnWeightLayout, RunningStatistics, Sequences, Softmax, TensorDesc,
};

use crate::request::Request;
use crate::{Failure, Result};

pub fn operation(name: &str, of: &Request) -> Result<Operation> {
    Ok(match name {
        "transform.forward" => Operation::transform(of.tensor("x")?, of.tensor("y")?),
        "conv.forward" => conv(of)?.forward(),
        "conv.backward_data" => conv(of)?.backward_data(),
        "conv.backward_weights" => conv(of)?.backward_weights(),
        "conv.backward_bias" => summed_by_channel(of.tensor("dy")?)?.backward_bias(),
        "batch_norm.training" => batch_norm(of)?.training(),
        "batch_norm.inference" => batch_norm(of)?.inference(),
        "batch_norm.backward" => batch_norm(of)?.backward(),
        "batch_norm.inference_backward" => batch_norm(of)?.inference_backward(),
        "norm.forward" => norm(of)?.forward(),
        "norm.training" => norm(of)?.training(),
        "norm.backward" => norm(of)?.input_gradient(of.tensor("dx")?).backward(),
        "softmax.forward" => softmax(of)?.forward(),
        "softmax.backward" => softmax(of)?.backward(),
        "pool.forward" => pool(of)?.forward(),
        "pool.backward" => pool(of)?.backward(),
        "glu.forward" => glu(of)?.forward(),
        "glu.backward" => glu(of)?.input_gradient(of.tensor("dx")?).backward(),
        "dropout.forward" => dropout(of)?.forward(),
        "ctc.forward" => ctc(of)?.forward(),
        "ctc.training" => ctc(of)?.input_gradient(of.tensor("dx")?).forward_with_gradient(),
        "rnn.inference" => rnn(of)?.inference(),
        "rnn.training" => rnn(of)?.training(),
        "rnn.backward_data" => rnn(of)?.backward_data(),
        "rnn.backward_weights" => rnn(of)?.backward_weights(),
        _ => return Err(Failure::argument(format_args!("there is no op {name}"))),
    }?)
}

fn conv(of: &Request) -> Result<Conv> {
    let options = ConvOptions::new()
        .stride(of.per_axis("stride")?)
        .dilation(of.per_axis("dilation")?)
        .asymmetric_padding(of.per_axis("padding")?, of.per_axis("padding_after")?)
        .output_padding(of.per_axis("output_padding")?)
        .groups(of.get("groups")?)
        .transposed(of.get("transposed")?)
        .allow_tf32(of.get("allow_tf32")?)
        .allow_winograd(of.get("allow_winograd")?);
    let options = if of.get("same_padding")? { options.same_padding() } else { options };
    let layer = Conv::new(of.tensor("x")?, of.tensor("w")?, &options)?;
    let layer = layer.activation(of.activation()?);
    let layer = of.with("bias", of.with("scale", layer, Conv::scale), Conv::bias);
    of.output(of.with("residual", layer, Conv::residual), Conv::output)
}

/// A layer whose result is `dy`. The bias gradient depends on nothing else.
fn summed_by_channel(dy: &TensorDesc) -> Result<Conv> {
    let filter: Vec<_> = (0..dy.rank()).map(|axis| if axis < 2 { dy.shape()[1] } else { 1 }).collect();
    Ok(Conv::new(dy, &TensorDesc::new(dy.dtype(), &filter)?, &ConvOptions::new())?.output(dy)?)
}

fn batch_norm(of: &Request) -> Result<BatchNorm> {
    let running = match (of.optional("running_mean"), of.optional("next_running_mean")) {
        (None, _) => RunningStatistics::Ignore,
        (Some(_), None) => RunningStatistics::Update,
        (Some(_), Some(_)) => RunningStatistics::WriteNext,
    };
    let statistics = of.optional("running_mean").or(of.optional("saved_mean")).map_or(DType::F32, TensorDesc::dtype);
    let mut layer = BatchNorm::new(of.tensor("x")?)?
        .parameter_types(of.tensor("scale")?.dtype(), statistics)
        .running_statistics(running)
        .epsilon(of.get("eps")?)
        .activation(of.activation()?);
    layer = of.output(of.with("residual", layer, BatchNorm::residual), BatchNorm::output)?;
    Ok(of.with("dx", layer, BatchNorm::input_gradient))
}

fn norm(of: &Request) -> Result<Norm> {
    let x = of.tensor("x")?;
    let extent = of.get("extent")?;
    let layer = match of.get::<String>("kind")?.as_str() {
        "group" => Norm::group(x, extent),
        "rms" => Norm::rms(x, extent),
        _ => Norm::layer(x, extent),
    }?;
    let layer = of.with("bias", of.with("weight", layer, Norm::weight), Norm::bias);
    of.output(layer.epsilon(of.get("eps")?), Norm::output)
}

fn softmax(of: &Request) -> Result<Softmax> {
    let layer = Softmax::new(of.tensor("x")?, of.get("axis")?)?.log(of.get("log")?);
    // One description stands for both `y` and `dy`.
    let dy_alignment = of.optional("dy").map_or(0, TensorDesc::alignment);
    of.output(layer, |layer, y| layer.output(&y.aligned_to(y.alignment() | dy_alignment)))
}

fn pool(of: &Request) -> Result<Pool> {
    let mode = of.choice("mode")?;
    let size = of.per_axis("size")?;
    let options = match of.get("adaptive")? {
        true => PoolOptions::adaptive(mode, size),
        false => PoolOptions::new(mode, size)
            .stride(of.per_axis("stride")?)
            .padding(of.per_axis("padding")?)
            .dilation(of.per_axis("dilation")?)
            .ceil_mode(of.get("ceil_mode")?),
    };
    let layer = of.output(Pool::new(of.tensor("x")?, &options)?, Pool::output)?;
    match of.optional("indices") {
        Some(indices) => Ok(layer.indices(indices, of.choice("index_mode")?)?),
        None => Ok(layer),
    }
}

fn glu(of: &Request) -> Result<Glu> {
    of.output(Glu::new(of.tensor("x")?, of.get("axis")?, of.activation()?)?, Glu::output)
}

fn dropout(of: &Request) -> Result<Dropout> {
    let layer = of.output(Dropout::new(of.tensor("x")?, of.get("rate")?)?, Dropout::output)?;
    Ok(of.with("counter", layer, |layer, _| layer.device_counter()))
}

fn ctc(of: &Request) -> Result<CtcLoss> {
    let [x, labels, steps, counts] = ["x", "labels", "input_lengths", "label_lengths"].map(|name| of.tensor(name));
    let loss = CtcLoss::new(x?, labels?, steps?, counts?)?.input(CtcInput::LogProbabilities);
    Ok(loss.blank(of.get("blank")?).infeasible(of.choice("infeasible")?).longest_label(of.get("longest")?))
}

fn rnn(of: &Request) -> Result<Rnn> {
    let options = RnnOptions::new(of.choice("cell")?, of.get("input")?, of.get("hidden")?)
        .layers(of.get("layers")?)
        .bidirectional(of.get("bidirectional")?)
        .bias(of.get("bias")?)
        .projection(of.get("projection")?)
        .weight_layout(RnnWeightLayout::PyTorch);
    let sequences = match of.get::<Option<Vec<usize>>>("batch_sizes")? {
        Some(sizes) => Sequences::from_batch_sizes(of.choice("layout")?, &sizes),
        None => Sequences::uniform(of.choice("layout")?, of.get("steps")?, of.get("batch")?),
    }?;
    let has = |name| of.optional(name).is_some();
    let layers = Rnn::new(of.tensor("x")?.dtype(), &sequences, &options)?;
    Ok(layers.initial_state(has("hx"), has("cx")).final_state(has("hy"), has("cy")))
}
