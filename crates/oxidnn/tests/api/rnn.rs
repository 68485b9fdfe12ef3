//! Recurrent layers through the public API, with training's passes feeding each other.

use std::collections::BTreeMap;

use oxidnn::{
    Args, DType, Device, Error, Operation, Plan, PlanOptions, Result, Rnn, RnnCell, RnnOptions, RnnParameter,
    SequenceLayout, Sequences, Tensor,
};

type Values = BTreeMap<&'static str, Vec<f32>>;

/// Runs on `values`, and adds the outputs to them.
fn run(device: &Device, solver: Option<&str>, operation: &Operation, values: &mut Values) -> Result<()> {
    let options = solver.into_iter().fold(PlanOptions::new(), PlanOptions::solver);
    let input = |(name, desc)| Ok((name, Tensor::from_memory(device, &desc, &values[name])?));
    let output = |(name, desc)| Ok((name, Tensor::zeros(device, &desc)?));
    let inputs = operation.inputs().into_iter().map(input).collect::<Result<Vec<_>>>()?;
    let mut outputs = operation.outputs().into_iter().map(output).collect::<Result<Vec<_>>>()?;
    let args = inputs.iter().fold(Args::new(), |args, (name, tensor)| args.input(name, tensor));
    let args = outputs.iter_mut().fold(args, |args, (name, tensor)| args.output(name, tensor));
    Plan::new(device, operation, &options)?.run(args)?;
    outputs.iter().try_for_each(|(name, tensor)| tensor.to_vec().map(|data| drop(values.insert(name, data))))
}

fn train(device: &Device, solver: Option<&str>, rnn: &Rnn, values: &mut Values) -> Result<()> {
    [rnn.training()?, rnn.backward_data()?, rnn.backward_weights()?]
        .iter()
        .try_for_each(|it| run(device, solver, it, values))
}

/// Every input that the network has, large enough to saturate some gates.
fn inputs(rnn: &Rnn) -> Values {
    let sizes = [("x", 4.0), ("w", 0.9), ("hx", 1.0), ("cx", 2.0), ("dy", 1.0), ("dhy", 1.0), ("dcy", 1.0)];
    let fill = |(name, size): (_, f32)| {
        Some((name, (1..=rnn.desc(name).ok()?.len()).map(|i| size * ((i * i) as f32 * size).sin()).collect()))
    };
    sizes.into_iter().filter_map(fill).collect()
}

fn network(options: RnnOptions, sequences: &Sequences) -> Result<Rnn> {
    let rnn = Rnn::new(DType::F32, sequences, &options.layers(2).bidirectional(true))?;
    Ok(rnn.initial_state(true, true).final_state(true, true))
}

#[test]
fn gradients_match_finite_differences() -> Result<()> {
    const STEP: f32 = 1.0 / 512.0;
    let device = Device::cpu()?;
    let sequences = Sequences::new(SequenceLayout::BatchMajor, 3, &[2, 3])?;
    let [relu, tanh, lstm, gru] =
        [RnnCell::Relu, RnnCell::Tanh, RnnCell::Lstm, RnnCell::Gru].map(|it| RnnOptions::new(it, 2, 2));
    for options in [relu, tanh, lstm, gru, lstm.projection(1), gru.skip_input(true)] {
        let rnn = network(options, &sequences)?.dropout(0.25)?;
        let mut values = inputs(&rnn);
        let forward = rnn.training()?;
        train(&device, Some("reference"), &rnn, &mut values)?;
        let loss = |name, at: usize, step| {
            let mut values = values.clone();
            values.get_mut(name).unwrap()[at] += step;
            run(&device, Some("reference"), &forward, &mut values).unwrap();
            let pairs =
                [("y", "dy"), ("hy", "dhy"), ("cy", "dcy")].into_iter().filter(|(it, _)| values.contains_key(it));
            pairs
                .flat_map(|(it, weights)| values[it].iter().zip(&values[weights]))
                .map(|(a, b)| f64::from(a * b))
                .sum::<f64>()
        };
        for (name, gradient) in [("x", "dx"), ("w", "dw"), ("hx", "dhx"), ("cx", "dcx")] {
            for (at, &ours) in values.get(gradient).into_iter().flatten().enumerate() {
                let slope = ((loss(name, at, STEP) - loss(name, at, -STEP)) / f64::from(2.0 * STEP)) as f32;
                assert!(
                    (ours - slope).abs() < 2e-3 * (1.0 + slope.abs()),
                    "{forward}: {gradient}[{at}] is {ours}, not {slope}"
                );
            }
        }
    }
    Ok(())
}

#[test]
fn a_padded_batch_in_any_order_matches_the_packed_one_whatever_its_padding_holds() -> Result<()> {
    let device = Device::auto()?;
    let options = RnnOptions::new(RnnCell::Lstm, 3, 5);
    let padded = Sequences::new(SequenceLayout::TimeMajor, 4, &[2, 4, 0, 3])?;
    let (packed, order) = padded.packed()?;
    assert_eq!((packed.lengths(), &order[..]), (vec![4, 3, 2, 0], &[1, 3, 0, 2][..]));
    let back = [2, 0, 3, 1];

    let [on_packed, on_padded] = [&packed, &padded].map(|it| network(options, it).unwrap().initial_state(false, false));
    let mut expected = inputs(&on_packed);
    ["dhy", "dcy"].into_iter().for_each(|name| expected.get_mut(name).unwrap().fill(0.5));
    let mut values = expected.clone();
    for name in ["x", "dy"] {
        values.insert(name, packed.rearrange(&expected[name], &padded, &back, f32::NAN)?);
    }
    train(&device, None, &on_packed, &mut expected)?;
    train(&device, None, &on_padded, &mut values)?;

    let agree = |name, expected: &[f32]| {
        assert!(values[name].iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-4), "{name}")
    };
    agree("dw", &expected["dw"]);
    for name in ["y", "dx"] {
        agree(name, &packed.rearrange(&expected[name], &padded, &back, 0.0)?);
    }
    let in_our_order = expected["hy"].chunks(4 * 5).flat_map(|states| back.map(|sample| &states[sample * 5..][..5]));
    agree("hy", &in_our_order.collect::<Vec<_>>().concat());
    Ok(())
}

#[test]
fn each_layer_has_its_own_mask() -> Result<()> {
    // Each layer passes its input on unchanged, so two equal masks would keep half of it, and independent ones a quarter.
    let options = RnnOptions::new(RnnCell::Relu, 1, 1).bias(false).layers(3);
    let rnn = Rnn::new(DType::F32, &Sequences::uniform(SequenceLayout::Packed, 100, 40)?, &options)?.dropout(0.5)?;
    let mut values = Values::from([("x", vec![1.0; 4000]), ("w", [1.0, 0.0].repeat(3))]);
    run(&Device::auto()?, None, &rnn.training()?, &mut values)?;
    let count = |value| values["y"].iter().filter(|&&y| y == value).count();
    assert!((900..1100).contains(&count(4.0)) && count(4.0) + count(0.0) == 4000);
    Ok(())
}

#[test]
fn the_flat_buffer_is_miopens() -> Result<()> {
    let rnn = network(RnnOptions::new(RnnCell::Lstm, 3, 2), &Sequences::uniform(SequenceLayout::Packed, 1, 1)?)?;
    let offset = |layer, direction, parameter| rnn.parameter(layer, direction, parameter).map(|it| it.2);
    assert_eq!(
        [offset(0, 0, RnnParameter::HiddenMatrix), offset(1, 0, RnnParameter::InputMatrix)],
        [Some(48), Some(80)]
    );
    assert_eq!(
        [offset(1, 1, RnnParameter::HiddenMatrix), offset(0, 0, RnnParameter::InputBias)],
        [Some(160), Some(176)]
    );
    assert_eq!((offset(0, 0, RnnParameter::Projection), rnn.desc("w")?.len()), (None, 240));
    Ok(())
}

#[test]
fn inference_needs_no_more_memory_for_more_layers() -> Result<()> {
    let device = Device::auto()?;
    let sequences = Sequences::uniform(SequenceLayout::Packed, 65_536, 2)?;
    let workspace = |layers| {
        let rnn = Rnn::new(DType::F16, &sequences, &RnnOptions::new(RnnCell::Gru, 8, 8).layers(layers))?;
        Plan::new(&device, &rnn.inference()?, &PlanOptions::new()).map(|plan| plan.workspace_bytes())
    };
    assert_eq!(workspace(1)?, workspace(12)?);
    Ok(())
}

#[test]
fn bad_input_is_a_typed_error_and_writes_nothing() -> Result<()> {
    fn refused<T>(result: Result<T>, words: &str) {
        let Err(error @ Error::InvalidArgument { .. }) = result else { panic!("{words}: not refused as invalid") };
        assert!(error.to_string().contains(words), "{error}");
    }
    refused(Sequences::from_batch_sizes(SequenceLayout::Packed, &[4, 2, 3]), "2 and then 3");
    refused(Sequences::new(SequenceLayout::Packed, 5, &[1, 5]), "1 and then 5");
    refused(Sequences::new(SequenceLayout::BatchMajor, 5, &[1, 6]), "got 6");
    let options = RnnOptions::new(RnnCell::Gru, 3, 4);
    let sequences = Sequences::uniform(SequenceLayout::Packed, 2, 2)?;
    refused(Rnn::new(DType::F32, &sequences, &options.skip_input(true)), "skip mode");
    refused(Rnn::new(DType::F32, &sequences, &options.projection(2)), "gru");
    refused(Rnn::new(DType::I8, &sequences, &options), "int8");

    let device = Device::auto()?;
    let rnn = Rnn::new(DType::F32, &sequences, &options)?;
    let plan = Plan::new(&device, &rnn.training()?, &PlanOptions::new())?;
    for short in ["w", "reserve"] {
        let ones = |name| {
            let mut shape = rnn.desc(name)?.shape().to_vec();
            shape[0] -= usize::from(name == short);
            Tensor::from_slice(&device, &shape, &vec![1.0f32; shape.iter().product()])
        };
        let x = ones("x")?;
        let w = ones("w")?;
        let mut y = ones("y")?;
        let mut reserve = ones("reserve")?;
        refused(
            plan.run(Args::new().input("x", &x).input("w", &w).output("y", &mut y).output("reserve", &mut reserve)),
            short,
        );
        assert_eq!(y.to_vec::<f32>()?, [1.0; 16]);
    }
    Ok(())
}
