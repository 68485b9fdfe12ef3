//! The comparison that the tests share.

use std::collections::HashMap;

use candle::{DType, Device, Result, Tensor, Var};
use candle_nn::VarBuilder;

/// The largest error in each type, as a share of the largest value.
const TOLERANCES: [(DType, f64); 3] = [(DType::F32, 1e-5), (DType::F16, 4e-3), (DType::BF16, 3e-2)];

/// An input's name and shape. Parameters have the names that the layer's constructor asks for.
pub type Input<'a> = (&'a str, &'a [usize]);

/// Checks one expression, in which `nn` stands for this crate and then for candle-nn.
macro_rules! same {
    ($inputs:expr, |$x:ident, $vb:ident| $body:expr) => {
        crate::compare::check(
            $inputs,
            |$x, $vb| {
                use oxidnn_candle as nn;
                $body
            },
            |$x, $vb| {
                use candle_nn as nn;
                $body
            },
        )
    };
}

/// The CPU, and the GPU if the crate is built for one.
pub fn devices() -> Result<Vec<Device>> {
    let gpu = cfg!(feature = "cuda").then(|| Device::new_cuda(0)).transpose()?;
    Ok([Device::Cpu].into_iter().chain(gpu).collect())
}

/// Values that every type holds exactly. The first 255 differ from each other, so that a maximum has a gradient.
pub fn random(rng: &mut fastrand::Rng, shape: &[usize]) -> Result<Tensor> {
    let mut values = Vec::from_iter((-127..=127).map(|it| f64::from(it) / 128.0));
    rng.shuffle(&mut values);
    Tensor::from_vec(values.into_iter().cycle().take(shape.iter().product()).collect(), shape, &Device::Cpu)
}

pub fn values(tensor: &Tensor) -> Result<Vec<f64>> {
    tensor.to_dtype(DType::F64)?.flatten_all()?.to_vec1()
}

pub fn assert_close(got: &Tensor, expected: &Tensor, tolerance: f64, what: &str) -> Result<()> {
    assert_eq!(got.dims(), expected.dims(), "{what}");
    let expected = values(expected)?;
    let limit = tolerance * expected.iter().fold(0.0, |most, value| value.abs().max(most));
    for (index, (got, expected)) in values(got)?.into_iter().zip(expected).enumerate() {
        assert!((got - expected).abs() <= limit, "{what}: element {index} is {got}, not {expected}");
    }
    Ok(())
}

/// The same values with the order of their axes reversed in memory, at an offset that no vector access could take.
fn scattered(tensor: &Tensor) -> Result<Tensor> {
    let order = Vec::from_iter((0..tensor.rank()).rev());
    let reversed = tensor.permute(order.clone())?;
    let shifted = reversed.flatten_all()?.pad_with_zeros(0, 1, 0)?.narrow(0, 1, tensor.elem_count())?;
    shifted.reshape(reversed.shape())?.permute(order)
}

/// Calls a layer with the first tensor as its input, and all of them in its `VarBuilder`.
fn call(layer: &dyn Fn(&Tensor, VarBuilder) -> Result<Tensor>, inputs: &[Input], tensors: &[Tensor]) -> Result<Tensor> {
    let named = HashMap::from_iter(inputs.iter().map(|(name, _)| name.to_string()).zip(tensors.iter().cloned()));
    layer(&tensors[0], VarBuilder::from_tensors(named, tensors[0].dtype(), tensors[0].device()))
}

/// The gradient of `loss` at `tensor`, by central differences.
fn differentiate(tensor: &Tensor, loss: impl Fn(Tensor) -> Result<f64>) -> Result<Tensor> {
    const STEP: f64 = 1e-5;
    let centre = values(tensor)?;
    let moved = |index: usize, by: f64| {
        let mut values = centre.clone();
        values[index] += by;
        loss(Tensor::from_vec(values, tensor.shape(), &Device::Cpu)?)
    };
    let slopes = (0..centre.len()).map(|index| Ok((moved(index, STEP)? - moved(index, -STEP)?) / (2.0 * STEP)));
    Tensor::from_vec(slopes.collect::<Result<_>>()?, tensor.shape(), &Device::Cpu)
}

/// Compares `ours` with `reference` on every device, in every type and in two layouts, with gradients for no input, for
/// all, and for each alone. Running statistics are positive, and never have a gradient.
pub fn check(
    inputs: &[Input],
    ours: impl Fn(&Tensor, VarBuilder) -> Result<Tensor>,
    reference: impl Fn(&Tensor, VarBuilder) -> Result<Tensor>,
) -> Result<()> {
    let mut rng = fastrand::Rng::with_seed(1);
    let is_statistic = |index: usize| inputs[index].0.starts_with("running_");
    let mut exact = Vec::new();
    for (index, (_, shape)) in inputs.iter().enumerate() {
        let tensor = random(&mut rng, shape)?;
        exact.push(if is_statistic(index) { (tensor.abs()? + 0.5)? } else { tensor });
    }
    let y = call(&reference, inputs, &exact)?;
    let dy = random(&mut rng, y.dims())?;
    let mut gradients = HashMap::new();
    let differentiable = Vec::from_iter((0..inputs.len()).filter(|&index| !is_statistic(index)));
    for &index in &differentiable {
        let loss = |tensor| {
            let mut tensors = exact.clone();
            tensors[index] = tensor;
            (call(&reference, inputs, &tensors)? * &dy)?.sum_all()?.to_scalar()
        };
        gradients.insert(index, differentiate(&exact[index], loss)?);
    }

    let check_case = |device: &Device, (dtype, tolerance), is_scattered, tracked: &[usize]| {
        let case = format!("in {dtype:?} on {device:?}, scattered: {is_scattered}, tracking {tracked:?}");
        let moved = |tensor: &Tensor| tensor.to_dtype(dtype)?.to_device(device);
        let mut leaves = exact.iter().map(moved).collect::<Result<Vec<_>>>()?;
        for &index in tracked {
            leaves[index] = Var::from_tensor(&leaves[index])?.into_inner();
        }
        let placed = leaves.iter().map(|leaf| if is_scattered { scattered(leaf) } else { Ok(leaf.clone()) });
        let result = call(&ours, inputs, &placed.collect::<Result<Vec<_>>>()?)?;
        assert_eq!((result.dtype(), result.track_op()), (dtype, !tracked.is_empty()), "{case}");
        assert_close(&result, &y, tolerance, &format!("the result {case}"))?;
        let store = (result * moved(&dy)?)?.sum_all()?.backward()?;
        tracked.iter().try_for_each(|index| {
            let what = format!("the gradient of {} {case}", inputs[*index].0);
            assert_close(store.get(&leaves[*index]).expect(&what), &gradients[index], tolerance, &what)
        })
    };
    for device in devices()? {
        for (precision, is_scattered) in TOLERANCES.into_iter().flat_map(|it| [(it, false), (it, true)]) {
            check_case(&device, precision, is_scattered, &[])?;
            check_case(&device, precision, is_scattered, &differentiable)?;
        }
        differentiable.iter().try_for_each(|&index| check_case(&device, TOLERANCES[0], false, &[index]))?;
    }
    Ok(())
}
