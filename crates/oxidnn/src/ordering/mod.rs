//! Tests that safe code cannot get ahead of a GPU: every use of a tensor, and its release, is ordered after earlier uses.

mod recorder;
mod slots;

use oxidnn_core::gpu::Handle;

use self::recorder::{Kind, Recorder};
use crate::*;

fn borrow(device: &Device, handle: Handle) -> Stream {
    // SAFETY: the recorder takes any handle, and destroys none.
    unsafe { Stream::from_raw(device, std::ptr::without_provenance_mut(handle.0)) }
}

fn on_new_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    std::thread::scope(|scope| scope.spawn(work).join().unwrap())
}

fn vector(device: &Device) -> Result<Tensor> {
    Tensor::from_slice(device, &[1, 1, 4], &[0f32; 4])
}

#[test]
fn streams_are_ordered_by_the_tensors_that_they_share() -> Result<()> {
    let (gpu, device, _cache) = Recorder::open()?;
    let [mut x, mut y, mut z] = [vector(&device)?, vector(&device)?, vector(&device)?];
    let streams = [Stream::new(&device)?, Stream::new(&device)?, Stream::new(&device)?];
    let plan = Plan::new(&device, &Activation::Relu.forward(x.desc(), y.desc())?, &PlanOptions::new())?;
    let run = |stream: usize, from: &Tensor, to: &mut Tensor| {
        plan.run(Args::new().input("x", from).output("y", to).stream(&streams[stream])).map(|()| gpu.last(Kind::Launch))
    };

    let upload = gpu.last(Kind::Copy);
    let write = run(0, &z, &mut x)?;
    let reads = [run(1, &x, &mut y)?, run(2, &x, &mut z)?];
    assert!(write.follows(&upload) && reads.iter().all(|read| read.follows(&write)));
    assert!(!reads[1].follows(&reads[0]), "readers need not wait for each other");

    let overwrite = run(0, &vector(&device)?, &mut x)?;
    assert!(reads.iter().all(|read| overwrite.follows(read)));
    x.to_vec::<f32>()?;
    assert!(gpu.last(Kind::Copy).follows(&overwrite));

    let reads = [run(1, &x, &mut y)?, run(2, &x, &mut z)?];
    drop(streams);
    drop(x);
    assert!(reads.iter().all(|read| gpu.last(Kind::Free).follows(read)));
    Ok(())
}

#[test]
fn what_a_plan_keeps_is_freed_after_its_runs() -> Result<()> {
    let (gpu, device, _cache) = Recorder::open()?;
    let x = vector(&device)?;
    let w = vector(&device)?;
    let stream = Stream::new(&device)?;
    let frees_follow_the_run = |least: usize| {
        let run = gpu.last(Kind::Launch);
        let frees = gpu.take(Kind::Free);
        assert!(frees.len() >= least && frees.iter().all(|free| free.follows(&run)));
    };

    let conv = Conv::new(x.desc(), w.desc(), &ConvOptions::new())?.constant_weights(true);
    let plan = Plan::new(&device, &conv.forward()?, &PlanOptions::new())?;
    let packed = plan.pack(&w)?;
    let mut y = Tensor::zeros(&device, conv.output_desc())?;
    plan.run(Args::new().input("x", &x).packed("w", &packed).output("y", &mut y).stream(&stream))?;
    drop((plan, packed, y));
    frees_follow_the_run(2);

    // Two constants, a workspace for the result between the stages, and `y`.
    let chain = Fusion::new(x.desc()).residual(x.desc())?.conv(w.desc(), &ConvOptions::new())?;
    let constants = Args::new().input("residual", &x).input("w", &w);
    let plan = FusionPlan::with_constants(&device, &chain, constants, &PlanOptions::new())?;
    let copy = gpu.last(Kind::Copy);
    drop(plan.evaluate(Args::new().input("x", &x).stream(&stream))?);
    assert!(gpu.last(Kind::Launch).follows(&copy));
    drop(plan);
    frees_follow_the_run(4);
    Ok(())
}

#[test]
fn the_per_thread_stream_is_another_queue_in_each_thread() -> Result<()> {
    let (gpu, device, _cache) = Recorder::open()?;
    let [mut x, mut y] = [vector(&device)?, vector(&device)?];
    let plan = Plan::new(&device, &Activation::Relu.forward(x.desc(), y.desc())?, &PlanOptions::new())?;
    let stream = borrow(&device, Handle::PER_THREAD_STREAM);
    let run = |from: &Tensor, to: &mut Tensor| {
        plan.run(Args::new().input("x", from).output("y", to).stream(&stream)).map(|()| gpu.last(Kind::Launch))
    };

    let write = on_new_thread(|| run(&y, &mut x))?;
    let read = on_new_thread(|| run(&x, &mut y))?;
    assert!(read.follows(&write));
    drop(x);
    assert!(gpu.last(Kind::Free).follows(&read));
    Ok(())
}

#[test]
fn a_tensor_does_not_collect_its_readers() -> Result<()> {
    let (gpu, device, _cache) = Recorder::open()?;
    let desc = *vector(&device)?.desc();
    let plan = Plan::new(&device, &Activation::Relu.forward(&desc, &desc)?, &PlanOptions::new())?;
    let read = |x: &Tensor, stream: Stream| {
        let mut y = vector(&device)?;
        plan.run(Args::new().input("x", x).output("y", &mut y).stream(&stream)).map(|()| gpu.last(Kind::Launch))
    };
    let readers: [&dyn Fn(&Tensor) -> Result<_>; 3] =
        [&|x| read(x, borrow(&device, Handle(1000))), &|x| read(x, Stream::new(&device)?), &|x| {
            on_new_thread(|| read(x, borrow(&device, Handle::PER_THREAD_STREAM)))
        }];
    for reader in readers {
        let x = vector(&device)?;
        let reads = (0..100).map(|_| reader(&x)).collect::<Result<Vec<_>>>()?;
        let before = gpu.events();
        drop(x);
        assert!(gpu.events() - before <= 16, "freeing waits for each reader that is remembered");
        assert!(reads.iter().all(|read| gpu.last(Kind::Free).follows(read)));
    }
    Ok(())
}

#[test]
fn copies_follow_the_uses_of_both_tensors() -> Result<()> {
    let (gpu, device, _cache) = Recorder::open()?;
    let [mut x, mut y, mut z] = [vector(&device)?, vector(&device)?, vector(&device)?];
    let plan = Plan::new(&device, &Activation::Relu.forward(x.desc(), y.desc())?, &PlanOptions::new())?;
    let run = |from: &Tensor, to: &mut Tensor| {
        let stream = Stream::new(&device)?;
        plan.run(Args::new().input("x", from).output("y", to).stream(&stream)).map(|()| gpu.last(Kind::Launch))
    };

    let write = run(&vector(&device)?, &mut x)?;
    let read = run(&y, &mut z)?;
    y.copy_from(&x)?;
    assert!(gpu.last(Kind::Copy).follows(&write) && gpu.last(Kind::Copy).follows(&read));

    let write = run(&z, &mut x)?;
    let clone = x.try_clone()?;
    let copy = gpu.last(Kind::Copy);
    assert!(copy.follows(&write) && run(&clone, &mut z)?.follows(&copy));

    let error = y.copy_from(&vector(&Device::cpu()?)?).unwrap_err().to_string();
    assert!(error.starts_with("the source's device must be that of the destination, recorder"), "{error}");
    Ok(())
}

#[test]
fn an_event_orders_only_the_work_before_it() -> Result<()> {
    let (gpu, device, _cache) = Recorder::open()?;
    let launch = |stream: &Stream| gpu.queue(Kind::Launch, stream.0.handle()).map(|()| gpu.last(Kind::Launch));
    let [first, second] = [Stream::new(&device)?, Stream::new(&device)?];
    let before = launch(&first)?;
    let event = first.record()?;
    let after = launch(&first)?;
    drop(first);

    assert!(!launch(&second)?.follows(&before));
    second.wait(&event)?;
    let waiting = launch(&second)?;
    assert!(waiting.follows(&before) && !waiting.follows(&after));
    assert!(Device::cpu()?.stream().wait(&event).is_err());
    event.synchronize()
}
