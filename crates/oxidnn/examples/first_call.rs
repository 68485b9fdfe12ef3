//! What convolution costs the host: the first call, a plan for a new shape, and a run. `bench/first_call.py` runs it.

use std::time::{Duration, Instant};

use oxidnn::{Args, Conv, ConvOptions, DType, Device, Layout, Plan, PlanOptions, Result, Tensor, TensorDesc};

fn layer(batch: usize, side: usize) -> Result<(TensorDesc, TensorDesc, Conv)> {
    let desc = |shape: &[usize]| TensorDesc::packed(DType::F16, shape, Layout::ChannelsLast);
    let x = desc(&[batch, 128, side, side])?;
    let w = desc(&[128, 128, 3, 3])?;
    Ok((x, w, Conv::new(&x, &w, &ConvOptions::new().padding(1))?))
}

fn timed<T>(work: impl FnOnce() -> Result<T>) -> Result<(T, Duration)> {
    let start = Instant::now();
    work().map(|result| (result, start.elapsed()))
}

fn median(mut times: Vec<Duration>) -> Duration {
    times.sort();
    times[times.len() / 2]
}

fn main() -> Result<()> {
    let device = Device::auto()?;
    let (x, w, conv) = layer(32, 28)?;
    let ((x, w), first) = timed(|| {
        let x = Tensor::zeros(&device, &x)?;
        let w = Tensor::zeros(&device, &w)?;
        oxidnn::conv(&x, &w, &ConvOptions::new().padding(1))?;
        device.stream().synchronize().map(|()| (x, w))
    })?;
    println!("{device}\nfirst convolution: {first:.2?}");

    // A few of these shapes compile a kernel, which the median leaves out.
    let plan = |conv: &Conv| Plan::new(&device, &conv.forward()?, &PlanOptions::new());
    let times = (29..130).map(|side| timed(|| plan(&layer(32, side)?.2)).map(|(_, time)| time));
    println!("plan for a new shape: {:.2?}", median(times.collect::<Result<_>>()?));

    if device.is_gpu() {
        let plan = plan(&conv)?;
        let mut y = Tensor::zeros(&device, conv.output_desc())?;
        let mut run = || plan.run(Args::new().input("x", &x).input("w", &w).output("y", &mut y));
        let times = (0..201).map(|_| timed(&mut run).map(|(_, time)| time)).collect::<Result<_>>()?;
        println!("queueing a run, its launch included: {:.2?}", median(times));
    }
    Ok(())
}
