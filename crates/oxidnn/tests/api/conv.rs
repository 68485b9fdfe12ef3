//! Convolution through the public API, on the GPU if there is one.

use oxidnn::*;

fn device() -> Device {
    Device::auto().unwrap()
}

fn tensor(shape: &[usize], data: &[f32]) -> Tensor {
    Tensor::from_slice(&device(), shape, data).unwrap()
}

/// Small integers, so that every direct method gives the same bits.
fn counting(shape: &[usize]) -> Tensor {
    tensor(shape, &Vec::from_iter((0..shape.iter().product()).map(|i: usize| (i * 7 % 11) as f32 - 5.0)))
}

fn values(tensor: Result<Tensor>) -> Vec<f32> {
    tensor.unwrap().to_vec().unwrap()
}

fn message<T: std::fmt::Debug>(result: Result<T>) -> String {
    result.unwrap_err().to_string()
}

#[test]
fn one_call_for_each_pass() {
    let x = tensor(&[1, 1, 3], &[1.0, 2.0, 3.0]);
    let w = tensor(&[1, 1, 2], &[1.0, 10.0]);
    let dy = tensor(&[1, 1, 2], &[1.0, -2.0]);
    let options = ConvOptions::new();
    assert_eq!(values(conv(&x, &w, &options)), [21.0, 32.0]);
    assert_eq!(values(conv_backward_data(&dy, &w, x.desc(), &options)), [1.0, 8.0, -20.0]);
    assert_eq!(values(conv_backward_weights(&dy, &x, w.desc(), &options)), [-3.0, -4.0]);
    assert_eq!(values(conv_backward_bias(&dy)), [-1.0]);

    let scale = tensor(&[1], &[2.0]);
    let bias = tensor(&[1], &[-50.0]);
    let epilogue = Epilogue::new().scale(&scale).bias(&bias).residual(&dy).activation(Activation::LeakyRelu(0.5));
    assert_eq!(values(conv_fused(&x, &w, &options, epilogue)), [-3.5, 12.0]);
}

#[test]
fn same_padding_puts_the_odd_zero_last() {
    let x = tensor(&[1, 1, 4], &[1.0, 2.0, 3.0, 4.0]);
    let w = tensor(&[1, 1, 3], &[1.0, 10.0, 100.0]);
    let same = ConvOptions::new().same_padding();
    assert_eq!(values(conv(&x, &w, &same)), [210.0, 321.0, 432.0, 43.0]);
    assert_eq!(values(conv(&x, &w, &same.clone().stride(2))), [321.0, 43.0]);
    assert_eq!(values(conv(&x, &tensor(&[1, 1, 2], &[1.0, 10.0]), &same)), [21.0, 32.0, 43.0, 4.0]);
    assert_eq!(
        values(conv(&x, &w, &same.clone().stride(2).transposed(true))),
        [1.0, 10.0, 102.0, 20.0, 203.0, 30.0, 304.0, 40.0]
    );
    assert_eq!(conv(&x, &w, &same.stride(5).transposed(true)).unwrap().shape(), [1, 1, 20]);
}

#[test]
fn int8_is_exact_beyond_the_reach_of_f32() {
    let data = vec![127i8; 2049];
    let x = Tensor::from_slice(&device(), &[1, 2049, 1], &data).unwrap();
    assert_eq!(conv(&x, &x, &ConvOptions::new()).unwrap().to_vec::<i32>().unwrap(), [2049 * 127 * 127]);
}

#[test]
fn the_output_keeps_the_layout_and_reads_back_row_major() {
    let desc = TensorDesc::packed(DType::F16, &[1, 2, 3], Layout::ChannelsLast).unwrap();
    let x = Tensor::from_memory(&device(), &desc, &[1.0, 4.0, 2.0, 5.0, 3.0, 6.0].map(f16::from_f32)).unwrap();
    let swap = Tensor::from_slice(&device(), &[2, 2, 1], &[0.0, 1.0, 1.0, 0.0].map(f16::from_f32)).unwrap();
    let y = conv(&x, &swap, &ConvOptions::new()).unwrap();
    assert_eq!(y.desc(), &desc);
    assert_eq!(y.to_vec::<f16>().unwrap(), [4.0, 5.0, 6.0, 1.0, 2.0, 3.0].map(f16::from_f32));
}

#[test]
fn an_empty_batch_has_a_zero_weight_gradient() {
    let x = tensor(&[0, 2, 5], &[]);
    let w = counting(&[3, 2, 2]);
    let options = ConvOptions::new();
    let y = conv(&x, &w, &options).unwrap();
    assert_eq!(y.shape(), [0, 3, 4]);
    assert_eq!(values(conv_backward_weights(&y, &x, w.desc(), &options)), [0.0; 12]);
    assert_eq!(values(conv_backward_bias(&y)), [0.0; 3]);
}

#[test]
fn a_nan_reaches_only_the_outputs_that_read_it() {
    let x = tensor(&[1, 1, 6], &[1.0, 1.0, f32::NAN, 1.0, 1.0, f32::INFINITY]);
    let y = values(conv_fused(
        &x,
        &tensor(&[1, 1, 2], &[1.0, 1.0]),
        &ConvOptions::new(),
        Epilogue::new().activation(Activation::Relu),
    ));
    assert_eq!(format!("{y:?}"), "[2.0, NaN, NaN, 2.0, inf]");
}

#[test]
fn an_infinity_stays_in_its_group() {
    let mut data = vec![f16::ONE; 64 * 32 * 32];
    data[5] = f16::INFINITY;
    let channels_last = TensorDesc::packed(DType::F16, &[1, 64, 32, 32], Layout::ChannelsLast).unwrap();
    let x = Tensor::from_memory(&device(), &channels_last, &data).unwrap();
    let w = Tensor::from_slice(&device(), &[64, 4, 1, 1], &[f16::ONE; 256]).unwrap();
    let operation = Conv::new(x.desc(), w.desc(), &ConvOptions::new().groups(16)).unwrap().forward().unwrap();
    for solver in operation.solvers(&device()) {
        let plan = Plan::new(&device(), &operation, &PlanOptions::new().solver(solver));
        let mut y = Tensor::zeros(&device(), x.desc()).unwrap();
        plan.unwrap().run(Args::new().input("x", &x).input("w", &w).output("y", &mut y)).unwrap();
        let odd = y.to_vec::<f16>().unwrap().into_iter().enumerate().filter(|(_, value)| value.to_f32() != 4.0);
        assert!(odd.eq([4, 5, 6, 7].map(|channel| (channel * 1024, f16::INFINITY))), "{solver}");
    }
}

#[test]
fn packed_weights_serve_other_batch_sizes_and_the_reference_agrees() {
    let w = counting(&[20, 6, 1, 3]);
    let options = ConvOptions::new().padding([0, 1]);
    let layer = |x: &Tensor| Conv::new(x.desc(), w.desc(), &options).unwrap();
    let plan = |x: &Tensor| {
        Plan::new(&device(), &layer(x).constant_weights(true).forward().unwrap(), &PlanOptions::new()).unwrap()
    };
    let packed = plan(&counting(&[2, 6, 9, 9])).pack(&w).unwrap();
    let x = counting(&[3, 6, 9, 9]);
    assert!(plan(&x).accepts(&packed));

    let [mut y, mut expected] = [(); 2].map(|()| Tensor::zeros(&device(), layer(&x).output_desc()).unwrap());
    plan(&x).run(Args::new().input("x", &x).packed("w", &packed).output("y", &mut y)).unwrap();
    let reference =
        Plan::new(&device(), &layer(&x).forward().unwrap(), &PlanOptions::new().solver("reference")).unwrap();
    reference.run(Args::new().input("x", &x).input("w", &w).output("y", &mut expected)).unwrap();
    assert_eq!(values(Ok(y)), values(Ok(expected)));
}

#[test]
fn threads_share_a_plan_on_streams_of_their_own() {
    let x = counting(&[2, 8, 12, 12]);
    let w = counting(&[8, 8, 1, 3]);
    let options = ConvOptions::new();
    let layer = Conv::new(x.desc(), w.desc(), &options).unwrap();
    let expected = values(conv(&x, &w, &options));
    let plan = Plan::new(&device(), &layer.forward().unwrap(), &PlanOptions::new().workspace_limit(0)).unwrap();
    std::thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| {
                let stream = Stream::new(&device()).unwrap();
                let mut y = Tensor::zeros(&device(), layer.output_desc()).unwrap();
                for _ in 0..4 {
                    plan.run(
                        Args::new()
                            .input("x", &x)
                            .input("w", &w)
                            .output("y", &mut y)
                            .scalar("beta", 1.0)
                            .stream(&stream),
                    )
                    .unwrap();
                }
                drop(stream);
                assert!(values(Ok(y)).into_iter().eq(expected.iter().map(|value| 4.0 * value)));
            });
        }
    });
}

#[test]
fn a_graph_runs_again() {
    if !device().is_gpu() {
        return oxidnn_check::skip_without_gpu("graph capture", &"there is no GPU");
    }
    let x = tensor(&[1, 1, 1], &[3.0]);
    let mut y = tensor(&[1, 1, 1], &[0.0]);
    let device = device();
    let operation = Conv::new(x.desc(), x.desc(), &ConvOptions::new()).unwrap().forward().unwrap();
    let plan = Plan::new(&device, &operation, &PlanOptions::new().workspace_limit(0)).unwrap();
    // SAFETY: the plan needs no workspace, and both tensors outlive the graph and were last used on this stream.
    unsafe {
        let graph = device
            .stream()
            .capture(|| plan.run(Args::new().input("x", &x).input("w", &x).output("y", &mut y).scalar("beta", 1.0)))
            .unwrap();
        (0..2).for_each(|_| graph.launch(device.stream()).unwrap());
    }
    assert_eq!(values(Ok(y)), [18.0]);
}

#[test]
fn host_slices_and_raw_views_need_no_copy_and_may_not_overlap() {
    let cpu = Device::open("cpu", &DeviceOptions::new().threads(1)).unwrap();
    let desc = TensorDesc::new(DType::F32, &[1, 1, 2]).unwrap();
    let w = Tensor::from_slice(&cpu, &[1, 1, 1], &[3.0f32]).unwrap();
    let plan = Plan::new(
        &cpu,
        &Conv::new(&desc, w.desc(), &ConvOptions::new()).unwrap().forward().unwrap(),
        &PlanOptions::new(),
    )
    .unwrap();
    let mut memory = [1.0f32, 2.0, 0.0, 0.0];
    let (x, y) = memory.split_at_mut(2);
    let x = View::from_slice(&cpu, &desc, x).unwrap();
    let y = ViewMut::from_slice(&cpu, &desc, y).unwrap();
    plan.run(Args::new().input("x", x).input("w", &w).output("y", y)).unwrap();

    let start = memory.as_mut_ptr();
    // SAFETY: both lie within `memory`, and the run is refused before it touches either.
    let (x, y) = unsafe {
        (
            View::from_raw(&cpu, &desc, start.cast()).unwrap(),
            ViewMut::from_raw(&cpu, &desc, start.add(1).cast()).unwrap(),
        )
    };
    let refused = plan.run(Args::new().input("x", x).input("w", &w).output("y", y));
    assert_eq!(message(refused), "y must be apart from x, got an overlap of 4 bytes");
    assert_eq!(memory, [1.0, 2.0, 3.0, 6.0]);
    assert!(message(View::from_slice(&cpu, &desc, &memory[..1])).contains("within the 1 elements"));
}

#[test]
fn bad_layers_name_the_offending_value() {
    let desc = |shape: &[usize]| TensorDesc::new(DType::F32, shape).unwrap();
    let refusal = |w: &[usize], options: ConvOptions| message(Conv::new(&desc(&[1, 4, 5, 5]), &desc(w), &options));
    let options = ConvOptions::new;
    assert_eq!(
        refusal(&[2, 4, 3, 3], options().stride([1, 0])),
        "the stride along the width must be at least 1, got 0"
    );
    assert_eq!(
        refusal(&[3, 1, 3, 3], options().groups(3)),
        "the group count must be a divisor of the 4 input channels, got 3"
    );
    assert!(refusal(&[2, 4, 3, 3], options().dilation(3)).ends_with("at most the padded input's 5, got 7"));
    assert!(refusal(&[2, 3, 3, 3], options()).starts_with("the filter's second axis must be 4"));
    assert!(refusal(&[2, 4, 3, 3], options().padding([1, 1, 1])).ends_with("got 1x1x1"));
    assert!(refusal(&[2, 4, 3, 3], options().padding(usize::MAX)).contains("below 2^30"));
    assert!(
        refusal(&[4, 2, 3, 3], options().transposed(true).output_padding(1))
            .contains("below the stride or the dilation")
    );

    let layer = Conv::new(&desc(&[1, 1, 4]), &desc(&[2, 1, 1]), &options()).unwrap();
    assert!(message(layer.clone().bias(&desc(&[3])).forward()).starts_with("the shape of bias"));
    assert!(
        message(layer.clone().activation(Activation::Relu).backward_data())
            .contains("without a scale or an activation")
    );
    let repeating = layer.output(&TensorDesc::strided(DType::F32, &[1, 2, 4], &[0, 0, 1]).unwrap()).unwrap();
    assert!(
        message(Plan::new(&device(), &repeating.forward().unwrap(), &PlanOptions::new()))
            .contains("overlap with itself")
    );
    assert!(matches!(Tensor::zeros(&device(), &desc(&[1 << 45])), Err(Error::OutOfMemory { .. })));
}

#[test]
fn bad_arguments_are_refused_before_anything_is_written() {
    let x = counting(&[1, 1, 4]);
    let w = counting(&[1, 1, 2]);
    let mut y = tensor(&[1, 1, 3], &[7.0; 3]);
    let operation = Conv::new(x.desc(), w.desc(), &ConvOptions::new()).unwrap().forward().unwrap();
    let plan = Plan::new(&device(), &operation, &PlanOptions::new()).unwrap();
    let mut refusal = |args: Args| message(plan.run(args.output("y", &mut y)));
    let with_x = || Args::new().input("x", &x);
    assert_eq!(refusal(with_x()), "w must be given once, as an input, got nothing");
    assert_eq!(
        refusal(with_x().input("w", &x)),
        "w must be fp32 1x1x2 with strides 2x2x1, got fp32 1x1x4 with strides 4x4x1"
    );
    assert_eq!(refusal(with_x().input("w", &w).input("bias", &w)), "a tensor's name must be one of x, w, y, got bias");
    assert!(refusal(with_x().input("w", &w).scalar("gamma", 1.0)).ends_with("one of alpha, beta, got gamma"));
    assert_eq!(values(Ok(y)), [7.0; 3]);
    assert!(message(Plan::new(&device(), &operation, &PlanOptions::new().solver("fastest"))).contains("igemm_sm90"));
}
