//! Views, copies and conversions, against a model that keeps each element's own number.

use ndarray::{Array, ArrayD, Axis, IxDyn, s};
use oxidnn::{DType, Device, Element, Layout, Result, Safetensors, Tensor, TensorDesc, View, ViewMut, bf16};

fn message<T: std::fmt::Debug>(result: Result<T>) -> String {
    result.unwrap_err().to_string()
}

fn numbered(shape: &[usize]) -> ArrayD<i32> {
    Array::from_iter(0..shape.iter().product::<usize>() as i32).into_shape_with_order(shape).unwrap()
}

/// Some shape with this many elements.
fn factors(rng: &mut fastrand::Rng, mut elements: usize) -> Vec<usize> {
    let mut shape = Vec::new();
    for _ in 0..rng.usize(..3) {
        let divisors = Vec::from_iter((1..=elements.max(1)).filter(|&it| elements.is_multiple_of(it)));
        shape.push(rng.choice(divisors).unwrap());
        elements /= shape[shape.len() - 1];
    }
    shape.insert(rng.usize(..=shape.len()), elements);
    shape
}

#[test]
fn views_of_views_read_and_write_the_elements_that_ndarray_does() -> Result<()> {
    let device = Device::auto()?;
    let mut rng = fastrand::Rng::with_seed(1);
    let mut reshapes = [0; 2];
    for _ in 0..300 {
        let whole = numbered(&[2, 4, 1, 6]);
        let x = Tensor::from_ndarray(&device, whole.view())?;
        let mut copy = x.try_clone()?;
        let (mut model, mut view, mut written) = (whole.clone(), x.as_view(), copy.as_view_mut());
        macro_rules! apply {
            ($($call:tt)*) => { (view, written) = (view.$($call)*?, written.$($call)*?) };
        }
        for _ in 0..4 {
            let axis = rng.usize(..model.ndim());
            let length = model.shape()[axis];
            match rng.usize(..6) {
                0 => {
                    let mut order = Vec::from_iter(0..model.ndim());
                    rng.shuffle(&mut order);
                    apply!(permute(&order));
                    model = model.permuted_axes(order);
                }
                1 => {
                    apply!(transpose(0, axis));
                    model.swap_axes(0, axis);
                }
                2 => {
                    let start = rng.usize(..=length);
                    let range = start..rng.usize(start..=length).max(rng.usize(start..=length));
                    apply!(narrow(axis, range.clone()));
                    model.slice_axis_inplace(Axis(axis), range.into());
                }
                3 if length > 0 && model.ndim() > 1 => {
                    let index = rng.usize(..length);
                    apply!(select(axis, index));
                    model = model.index_axis_move(Axis(axis), index);
                }
                4 => {
                    apply!(unsqueeze(axis));
                    model = model.insert_axis(Axis(axis));
                }
                _ => {
                    let shape = factors(&mut rng, model.len());
                    let is_possible = view.reshape(&shape).is_ok();
                    let is_contiguous = model.iter().is_sorted_by(|a, b| **a + 1 == **b);
                    assert!(is_possible || !is_contiguous, "{view:?} to {shape:?}");
                    reshapes[usize::from(is_possible)] += 1;
                    if is_possible {
                        apply!(reshape(&shape));
                        model = ArrayD::from_shape_vec(shape, model.iter().copied().collect()).unwrap();
                    }
                }
            }
        }
        assert_eq!(view.to_ndarray::<i32>()?, model);
        assert_eq!(view.contiguous()?.to_ndarray::<i32>()?, model);
        written.copy_from_slice(&Vec::from_iter(model.iter().map(|number| -1 - number)))?;
        let expected = whole.mapv(|number| if model.iter().any(|&it| it == number) { -1 - number } else { number });
        assert_eq!(copy.to_ndarray::<i32>()?, expected);
        assert_eq!(x.to_ndarray::<i32>()?, whole);
    }
    assert!(reshapes.iter().all(|&count| count > 20), "{reshapes:?}");
    Ok(())
}

#[test]
fn ops_take_broadcast_and_owned_rearrangements() -> Result<()> {
    let device = Device::auto()?;
    let column = Tensor::from_slice(&device, &[2], &[1.0f32, 2.0])?.into_reshaped(&[2, 1])?;
    let repeated = column.broadcast_to(&[2, 2, 3])?;
    assert_eq!(repeated.reshape(&[2, 2, 3, 1])?.squeeze(3)?.desc().strides(), [0, 1, 0]);
    let row = column.try_clone()?.into_permuted(&[1, 0])?;
    assert_eq!(oxidnn::gemm(&row, repeated)?.to_vec::<f32>()?, [5.0; 6]);
    assert_eq!(oxidnn::binary(&column, &row, oxidnn::Binary::Sub)?.to_vec::<f32>()?, [0.0, -1.0, 1.0, 0.0]);
    assert_eq!(oxidnn::binary(&column, &row, oxidnn::Binary::Div)?.to_vec::<f32>()?, [1.0, 0.5, 2.0, 1.0]);
    Ok(())
}

#[test]
fn what_does_not_fit_is_named() -> Result<()> {
    let device = Device::auto()?;
    let mut x = Tensor::from_slice(&device, &[2, 3], &[1.0f32; 6])?;
    let pair = Tensor::from_slice(&device, &[2], &[0.0f32; 2])?;
    assert_eq!(message(x.reshape(&[4])), "the new shape must be one with the 6 elements of 2x3, got 4");
    assert!(message(x.transpose(0, 1)?.reshape(&[6])).contains("`contiguous` makes such a copy"));
    assert_eq!(
        message(x.permute(&[0, 0])),
        "the order of the axes must be each axis of the shape 2x3 once, got [0, 0]"
    );
    assert_eq!(
        message(x.narrow(1, 2..usize::MAX)),
        format!("the range of axis 1 must be within 0..3, got 2..{}", usize::MAX)
    );
    assert_eq!(message(x.transpose(2, 0)), "the axis must be below the rank of the shape 2x3, got 2");
    assert_eq!(message(x.select(0, 2)), "the index into axis 0 must be below 2, got 2");
    assert!(x.squeeze(0).is_err() && x.unsqueeze(3).is_err() && x.broadcast_to(&[3]).is_err());
    assert!(x.broadcast_to(&[usize::MAX, 2, 3]).is_err() && x.reshape(&[usize::MAX, usize::MAX]).is_err());
    assert_eq!(message(x.copy_from(&pair)), "the tensor's shape must be one that broadcasts to 2x3, got 2");
    assert_eq!(message(x.copy_from_slice(&[0u8; 5])), "the number of values must be 6, got 5");
    assert!(message(Tensor::from_bytes(&device, x.desc(), &[0; 23])).starts_with("the number of bytes must be 24"));
    let overlapping = TensorDesc::strided(DType::F32, &[2, 2], &[1, 1])?;
    assert!(message(x.view_mut(&overlapping, 0)?.copy_from(&pair)).contains("overlap with itself"));
    assert_eq!(x.to_vec::<f32>()?, [1.0; 6]);
    Ok(())
}

fn cast<From: Element, To: Element>(values: &[From]) -> Vec<To> {
    let x = Tensor::from_slice(&Device::auto().unwrap(), &[values.len()], values).unwrap();
    x.cast(To::DTYPE).unwrap().to_vec().unwrap()
}

#[test]
fn casts_round_and_saturate_alike_on_the_device_and_on_the_host() {
    let floats = [0.5, 1.5, -2.5, 1e30, -1e30, f32::NAN];
    assert_eq!(cast::<f32, i8>(&floats), [0, 2, -2, i8::MAX, i8::MIN, 0]);
    assert_eq!(cast::<f32, i32>(&floats), [0, 2, -2, i32::MAX, i32::MIN, 0]);
    assert_eq!(cast::<f32, u64>(&floats), [0, 2, 0, u64::MAX, 0, 0]);
    assert_eq!(cast::<i64, u64>(&[-1, i64::MAX - 2]), [0, i64::MAX as u64 - 2]);
    assert_eq!(cast::<u64, i64>(&[u64::MAX, (1 << 60) + 1]), [i64::MAX, (1 << 60) + 1]);
    assert_eq!(cast::<i64, i32>(&[-7, 1 << 40]), [-7, i32::MAX]);
    assert_eq!(cast::<i32, i64>(&[i32::MIN, (1 << 30) + 1]), [i32::MIN.into(), (1 << 30) + 1]);
    assert_eq!(cast::<f64, bf16>(&[0.1, 1e300]), [bf16::from_f32(0.1), bf16::INFINITY]);
    assert!(cast::<f64, f32>(&[]).is_empty());
}

#[test]
fn wide_elements_are_copied_exactly_at_the_highest_rank() -> Result<()> {
    let model = numbered(&[2; 8]).mapv(|number| i64::MAX - i64::from(number));
    let x = Tensor::from_ndarray(&Device::auto()?, model.view())?;
    assert_eq!(x.permute(&[7, 6, 5, 4, 3, 2, 1, 0])?.contiguous()?.to_ndarray::<i64>()?, model.t());
    Ok(())
}

#[test]
fn bytes_need_no_alignment_and_copies_keep_the_layout() -> Result<()> {
    let desc = TensorDesc::packed(DType::U16, &[1, 2, 2], Layout::ChannelsLast)?;
    let bytes = [0, 1, 1, 2, 2, 3, 3, 4, 4];
    let x = Tensor::from_bytes(&Device::auto()?, &desc, &bytes[1..])?;
    for copy in [x.try_clone()?, x.to_device(&Device::cpu()?)?, x.cast(DType::U16)?] {
        assert_eq!((copy.desc(), copy.to_bytes()?), (&desc, vec![1, 1, 3, 3, 2, 2, 4, 4]));
    }
    Ok(())
}

#[test]
fn arrays_without_gaps_are_viewed_in_place() -> Result<()> {
    let cpu = Device::cpu()?;
    let a = numbered(&[2, 3]);
    let mut b = ArrayD::<f32>::zeros(IxDyn(&[3, 2]));
    let source = View::from_ndarray(&cpu, a.t())?;
    assert_eq!(source.as_raw(), a.as_ptr().cast());
    ViewMut::from_ndarray(&cpu, b.view_mut())?.copy_from(source)?;
    assert_eq!(b, a.t().mapv(|number| number as f32));
    assert!(message(View::from_ndarray(&cpu, a.slice(s![.., ..2]))).contains("free of gaps"));
    assert!(message(View::from_ndarray(&cpu, a.slice(s![.., ..;-1]))).ends_with("got [3, -1]"));
    assert_eq!(Tensor::from_ndarray(&cpu, a.slice(s![.., ..;-2]))?.to_vec::<i32>()?, [2, 0, 5, 3]);
    Ok(())
}

#[test]
fn a_safetensors_file_is_read_as_its_format_says() -> Result<()> {
    let device = Device::auto()?;
    let header = r#"{"a":{"dtype":"BF16","shape":[1,2],"data_offsets":[0,4]},"b":{"dtype":"BOOL","shape":[],"data_offsets":[4,5]}}"#;
    let bytes = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &[0x80, 0x3f, 0x00, 0xc0, 1]].concat();
    let file = Safetensors::parse(&bytes)?;
    let a = file.load(&device, "a")?;
    assert_eq!((a.shape(), a.cast(DType::F32)?.to_vec::<f32>()?), (&[1, 2][..], vec![1.0, -2.0]));
    assert!(message(file.load(&device, "b")).ends_with("got BOOL"));
    assert_eq!(message(file.load(&device, "c")), "the tensor's name must be one of the file's 2, got c");
    assert!(message(Safetensors::parse(&bytes[..bytes.len() - 1])).starts_with("the bytes must be a safetensors file"));
    assert!(message(Safetensors::serialize([("a", &a), ("a", &a)])).contains("given once"));
    Ok(())
}
