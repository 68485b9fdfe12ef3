//! Linear layers, batched products, post-ops and 8-bit types, against values worked out by hand.

use oxidnn::{
    Activation, Args, Conv, ConvOptions, DType, Device, Epilogue, F8E4M3, Gemm, Linear, Operation, Plan, PlanOptions,
    PostOp, Result, Tensor, TensorDesc,
};

fn floats(device: &Device, shape: &[usize], values: &[f32]) -> Tensor {
    Tensor::from_slice(device, shape, values).unwrap()
}

fn plan(device: &Device, operation: Result<Operation>) -> Plan {
    Plan::new(device, &operation.unwrap(), &PlanOptions::new()).unwrap()
}

#[test]
fn a_linear_layer_and_its_gradients() -> Result<()> {
    let device = Device::auto()?;
    let x = floats(&device, &[2, 1, 2], &[1.0, 2.0, 3.0, 4.0]);
    let w = floats(&device, &[3, 2], &[1.0, 0.0, 0.0, 1.0, 1.0, -1.0]);
    let bias = floats(&device, &[3], &[10.0, -3.0, 0.0]);
    let epilogue = Epilogue::new().bias(&bias).activation(Activation::LeakyRelu(0.5));
    assert_eq!(oxidnn::linear_fused(&x, &w, epilogue)?.to_vec::<f32>()?, [11.0, -0.5, -0.5, 13.0, 1.0, -0.5]);

    let dy = oxidnn::linear(&x, &w)?;
    assert_eq!((dy.desc().shape(), dy.to_vec::<f32>()?), (&[2, 1, 3][..], vec![1.0, 2.0, -1.0, 3.0, 4.0, -1.0]));
    assert_eq!(oxidnn::linear_backward_data(&dy, &w)?.to_vec::<f32>()?, [0.0, 3.0, 2.0, 5.0]);
    assert_eq!(oxidnn::linear_backward_weights(&dy, &x)?.to_vec::<f32>()?, [10.0, 14.0, 14.0, 20.0, -4.0, -6.0]);
    assert_eq!(oxidnn::linear_backward_bias(&dy)?.to_vec::<f32>()?, [4.0, 6.0, -2.0]);
    Ok(())
}

#[test]
fn batches_broadcast_and_their_gradients_are_summed() -> Result<()> {
    let device = Device::auto()?;
    let a = floats(&device, &[2, 1, 1, 2], &[1.0, 2.0, 3.0, 4.0]);
    let b = floats(&device, &[2, 2, 1], &[1.0, 10.0, 100.0, 1000.0]);
    let c = oxidnn::gemm(&a, &b)?;
    assert_eq!((c.desc().shape(), c.to_vec::<f32>()?), (&[2, 2, 1, 1][..], vec![21.0, 2100.0, 43.0, 4300.0]));

    let product = Gemm::new(a.desc(), b.desc())?;
    let dc = floats(&device, &[2, 2, 1, 1], &[1.0, 2.0, 3.0, 4.0]);
    let [mut da, mut db] = [&a, &b].map(|it| Tensor::zeros(&device, it.desc()).unwrap());
    plan(&device, product.backward_a()).run(Args::new().input("dc", &dc).input("b", &b).output("da", &mut da))?;
    plan(&device, product.backward_b()).run(Args::new().input("dc", &dc).input("a", &a).output("db", &mut db))?;
    assert_eq!(da.to_vec::<f32>()?, [201.0, 2010.0, 403.0, 4030.0]);
    assert_eq!(db.to_vec::<f32>()?, [10.0, 14.0, 14.0, 20.0]);
    Ok(())
}

#[test]
fn a_gate_halves_the_output() -> Result<()> {
    let device = Device::auto()?;
    let x = floats(&device, &[1], &[1.0]);
    let w = floats(&device, &[4, 1], &[2.0, 3.0, 5.0, -7.0]);
    let layer = Linear::new(x.desc(), w.desc())?.then(PostOp::Gate(Activation::Relu))?;
    let mut y = Tensor::zeros(&device, layer.output_desc())?;
    plan(&device, layer.forward()).run(Args::new().input("x", &x).input("w", &w).output("y", &mut y))?;
    assert_eq!(y.to_vec::<f32>()?, [10.0, 0.0]);
    Ok(())
}

/// The manual's recipe: the padding stands for the zero point, and the output rounds ties to even and saturates.
#[test]
fn int8_with_zero_points() -> Result<()> {
    let device = Device::auto()?;
    let options = ConvOptions::new().padding(1);
    let w = Tensor::from_slice(&device, &[1, 1, 3], &[1i8, 2, 4])?;
    // These stand for 1, 3 and 110.
    let x = Tensor::from_slice(&device, &[1, 1, 3], &[-9i8, -7, 100])?;
    let negated_zero_point = Tensor::from_slice(&device, &[1, 1, 3], &[10i8; 3])?;
    let [one, scale, zero_point] = [1.0, 0.25, 20.0].map(|value| floats(&device, &[1], &[value]));
    let correction = oxidnn::conv_fused(&negated_zero_point, &w, &options, Epilogue::new().scale(&one))?;

    let layer = Conv::new(x.desc(), w.desc(), &options)?.output(x.desc())?.bias(correction.desc());
    let layer = layer.then(PostOp::Scale(*scale.desc()))?.then(PostOp::Bias(*zero_point.desc()))?;
    let mut y = Tensor::zeros(&device, x.desc())?;
    let args = Args::new().input("x", &x).input("w", &w).input("bias", &correction).input("scale", &scale);
    plan(&device, layer.forward()).run(args.input("bias.2", &zero_point).output("y", &mut y))?;
    assert_eq!(y.to_vec::<i8>()?, [24, 127, 76]);
    Ok(())
}

#[test]
fn fp8_saturates_and_reports_its_largest_magnitude() -> Result<()> {
    let device = Device::auto()?;
    let fp8 = |shape: &[usize], values: [f32; 2]| Tensor::from_slice(&device, shape, &values.map(F8E4M3::from_f32));
    let x = fp8(&[2, 1], [1.5, -448.0])?;
    let w = fp8(&[2, 1], [1.5, 2.0])?;
    let layer =
        Linear::new(x.desc(), w.desc())?.then(PostOp::Amax)?.output(&TensorDesc::new(DType::F8E4M3, &[2, 2])?)?;
    let mut y = Tensor::zeros(&device, layer.output_desc())?;
    let mut amax = floats(&device, &[1], &[0.0]);
    let args = Args::new().input("x", &x).input("w", &w).output("y", &mut y).output("amax", &mut amax);
    plan(&device, layer.forward()).run(args)?;
    assert_eq!(Vec::from_iter(y.to_vec::<F8E4M3>()?.iter().map(F8E4M3::to_f32)), [2.25, 3.0, -448.0, -448.0]);
    assert_eq!(amax.to_vec::<f32>()?, [896.0]);
    Ok(())
}

#[test]
fn errors_name_their_cause() -> Result<()> {
    let desc = |shape: &[usize]| TensorDesc::new(DType::F16, shape).unwrap();
    let layer = Linear::new(&desc(&[4, 8]), &desc(&[3, 8]))?;
    let gelu = PostOp::Activation(Activation::Gelu);
    let errors = [
        (Linear::new(&desc(&[4, 8]), &desc(&[8, 3])).err(), "ends with the 3 inputs of w, got 4x8"),
        (Gemm::new(&desc(&[2, 4, 8]), &desc(&[3, 8, 5])).err(), "broadcasts with that of a, 2, got 3"),
        (layer.clone().then(PostOp::Gate(Activation::Silu)).err(), "before a gate must be even, got 3"),
        (layer.clone().then(gelu)?.then(gelu).err(), "got gelu after gelu"),
        (layer.clone().then(gelu)?.backward_weights().err(), "apply their gradients to dy first"),
        (layer.then(PostOp::Scale(desc(&[4])))?.forward().err(), "the shape of scale must be 3, or 4x3"),
    ];
    for (error, expected) in errors {
        let message = error.map_or("no error".into(), |error| error.to_string());
        assert!(message.contains(expected), "{message}");
    }
    Ok(())
}
