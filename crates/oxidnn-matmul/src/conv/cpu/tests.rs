use fastrand::Rng;
use oxidnn_check::{Reference, Trial};
use oxidnn_core::cpu::{Caches, CpuInfo, Isa};
use oxidnn_core::device::{Device, DeviceOptions, Stream, Target};
use oxidnn_core::plan::{Candidates, Case, Plan, PlanOptions};
use oxidnn_core::tensor::{DType, Layout, TensorDesc};
use oxidnn_cpu::product::Word;
use pulp::bytemuck::cast_slice;

use super::split::{Partition, Regions};
use super::{correlation, fits_workspace, igemm, weights, winograd};
use crate::conv::random::{Shapes, random, random_among};
use crate::conv::{ConvOptions, ConvProblem, Layer, Pass};
use crate::post_ops::PostOps;
use oxidnn_check::check_every_cpu_solution;
use oxidnn_ops::random::{one_in, pick};

/// Channels, side, filters, taps and stride, over the range that image models have.
const LAYERS: [[usize; 5]; 7] = [
    [3, 224, 64, 7, 2],
    [64, 56, 64, 3, 1],
    [64, 56, 256, 1, 1],
    [128, 56, 128, 3, 2],
    [256, 14, 256, 3, 1],
    [512, 7, 512, 3, 1],
    [2048, 7, 512, 1, 1],
];

fn problem(
    pass: Pass,
    batch: usize,
    [channels, side, filters, taps, stride]: [usize; 5],
    options: ConvOptions,
) -> ConvProblem {
    let tensor = |shape: &[usize]| TensorDesc::packed(DType::F32, shape, Layout::ChannelsLast).unwrap();
    let x = tensor(&[batch, channels, side, side]);
    let w = tensor(&[filters, channels / options.groups, taps, taps]);
    let layer = Layer::new(&x, &w, &options.stride(stride).padding(taps / 2)).unwrap();
    ConvProblem::new(layer, pass, PostOps::NONE, false).unwrap()
}

fn cpu(threads: usize) -> CpuInfo {
    CpuInfo { isa: Isa::widest(), threads, caches: Caches { l1: 32 << 10, l2: 1 << 20 } }
}

/// Runs the solver's best solution, or the best of all.
fn run<'a>(case: &'a Case, threads: usize, solver: Option<&str>) -> Trial<'a> {
    let device = Device::cpu(&DeviceOptions { threads: Some(threads), ..Default::default() }).unwrap();
    let options = PlanOptions { solver: solver.map(Into::into), ..Default::default() };
    let mut trial = Trial::new(case, &Stream::new(&device).unwrap(), 1).unwrap();
    trial.run(&Plan::new(&case.problem, &device, &options).unwrap(), false).unwrap();
    trial
}

fn three_by_three(rng: &mut Rng) -> Shapes {
    let groups = pick(rng, &[1, 1, 1, 2]);
    let transposed = one_in(rng, 4);
    let [channels, filters] = [(); 2].map(|()| pick(rng, &[8, 9, 16, 24, 35, 72, 136, 272]));
    let longest = pick(rng, &[7, 14, 50]);
    let mut x =
        vec![pick(rng, &[0, 1, 1, 1, 2, 2, 5]), groups * channels, rng.usize(1..longest), rng.usize(1..longest)];
    let mut w =
        if transposed { vec![groups * channels, filters, 3, 3] } else { vec![groups * filters, channels, 3, 3] };
    let options = ConvOptions::new().groups(groups).transposed(transposed);
    let mut options = options.asymmetric_padding(pick(rng, &[0, 1, 1, 2, 3]), pick(rng, &[0, 1, 1, 2]));
    if one_in(rng, 6) {
        x.insert(2, 3);
        w.insert(2, 1);
        options = options.stride([pick(rng, &[1, 2]), 1, 1]);
    }
    (options, x, w)
}

fn small_groups(rng: &mut Rng) -> Shapes {
    let groups = pick(rng, &[2, 7, 16, 40, 64, 300]);
    let taps = pick(rng, &[1, 3, 3, 5]);
    let [channels, filters] = [(); 2].map(|()| pick(rng, &[1, 1, 1, 2, 3, 4, 8]));
    let x = vec![rng.usize(1..4), groups * channels, rng.usize(1..45), rng.usize(1..45)];
    let options = ConvOptions::new().groups(groups).stride(rng.usize(1..3)).padding(pick(rng, &[0, taps / 2]));
    (options, x, vec![groups * filters, channels, taps, taps])
}

/// The registry's tests draw these too. With this test, a run under an emulator need not build the other ops.
#[test]
fn any_layers_match_the_reference() {
    check_every_cpu_solution(random, 30);
}

#[test]
fn three_by_three_filters_match_the_reference() {
    check_every_cpu_solution(|rng| random_among(rng, three_by_three), 45);
}

#[test]
fn small_groups_match_the_reference() {
    check_every_cpu_solution(|rng| random_among(rng, small_groups), 30);
}

#[test]
fn winograd_keeps_a_quarter_of_its_promised_error_on_wide_layers() {
    for (&pass, layer) in Pass::ALL.iter().zip([[512, 8, 32, 3, 1], [32, 8, 512, 3, 1], [24, 56, 24, 3, 1]]) {
        let case = Case::new(problem(pass, 2, layer, ConvOptions::new()));
        let solver = if pass == Pass::BackwardWeights { "winograd_cpu_weights" } else { "winograd_cpu" };
        let trial = run(&case, 2, Some(solver));
        let name = pass.names()[pass.written()];
        let answers = trial.answers(Reference::Cpu).unwrap();
        let expected = answers.values(trial.sample().stream(), name).unwrap().unwrap();
        let bytes = trial.read(name).unwrap();
        let got = bytes.as_chunks().0.iter().map(|&bytes| f64::from(f32::from_ne_bytes(bytes)));
        let error = got.zip(&expected).map(|(got, expected)| (got - expected).abs()).fold(0.0, f64::max);
        let scale = expected.iter().map(|value| value.abs()).fold(0.0, f64::max);
        println!("{pass}: {:.1e} of the scale", error / scale);
        assert!(error > 0.0 && error <= winograd::tiles::ERROR / 4.0 * scale, "{pass}: {error} of {scale}");
    }
}

#[test]
fn winograd_is_offered_only_on_request() {
    for &pass in Pass::ALL {
        let offers = |options| {
            let problem = problem(pass, 8, LAYERS[1], options);
            let candidates = Candidates::of(&problem, &Target::Cpu(cpu(2))).offered;
            candidates.iter().map(|candidate| candidate.solution().method_error() > 0.0).collect::<Vec<_>>()
        };
        assert!(offers(ConvOptions::new().allow_winograd(true))[0]);
        assert!(!offers(ConvOptions::new()).contains(&true));
    }
}

#[test]
fn results_have_the_same_bits_at_any_thread_count() {
    let plain = ConvOptions::new;
    let grouped = || ConvOptions::new().groups(48);
    let cases = [
        (problem(Pass::BackwardWeights, 4, [40, 30, 56, 1, 1], plain()), None),
        (problem(Pass::BackwardWeights, 4, [40, 30, 56, 3, 1], plain()), None),
        (problem(Pass::BackwardWeights, 2, [3, 70, 24, 5, 2], plain()), None),
        (problem(Pass::BackwardWeights, 4, [48, 30, 48, 3, 1], grouped()), None),
        (problem(Pass::Forward, 1, [80, 20, 72, 3, 2], plain()), Some("igemm_cpu")),
        (problem(Pass::Forward, 1, [80, 20, 72, 3, 1], plain()), Some("winograd_cpu")),
        (problem(Pass::BackwardData, 2, [48, 30, 48, 3, 2], grouped()), Some("depthwise_cpu")),
        (problem(Pass::Forward, 1, [80, 20, 72, 3, 2], plain()), Some("planar_cpu")),
        (problem(Pass::Forward, 3, [4500, 3, 200, 1, 1], plain()), Some("dot_cpu")),
    ];
    for (problem, solver) in cases {
        let name = problem.pass.names()[problem.pass.written()];
        let case = Case::new(problem);
        let [alone, others @ ..] = [1, 2, 7, 64].map(|threads| run(&case, threads, solver).read(name).unwrap());
        assert!(others.iter().all(|bits| *bits == alone), "{case:?}");
    }
}

#[test]
fn one_subnormal_input_counts_in_bf16_whichever_task_finds_it() {
    const CHANNELS: usize = 34;
    const SIDE: usize = 39;
    /// The bits of 2^-133, 2^127 and their product.
    const TINY: u16 = 0x0001;
    const HUGE: u16 = 0x7f00;
    const PRODUCT: u16 = 0x3c80;
    let tensor = |shape: &[usize]| TensorDesc::packed(DType::BF16, shape, Layout::ChannelsLast).unwrap();
    let [x, w] = [tensor(&[1, CHANNELS, SIDE, SIDE]), tensor(&[CHANNELS, CHANNELS, 1, 1])];
    let layer = Layer::new(&x, &w, &ConvOptions::new()).unwrap();
    let case = Case::new(ConvProblem::new(layer, Pass::Forward, PostOps::NONE, false).unwrap());
    let device = Device::cpu(&DeviceOptions { threads: Some(3), ..Default::default() }).unwrap();
    let options = PlanOptions { solver: Some("igemm_cpu".into()), ..Default::default() };
    let plan = Plan::new(&case.problem, &device, &options).unwrap();
    for place in [0, x.len() / 2, x.len() - 1] {
        let mut inputs = vec![0; x.len()];
        inputs[place] = TINY;
        let mut expected = vec![0; x.len()];
        expected[place / CHANNELS * CHANNELS..][..CHANNELS].fill(PRODUCT);
        let mut trial = Trial::new(&case, &Stream::new(&device).unwrap(), 1).unwrap();
        trial.write("x", cast_slice(&inputs)).unwrap();
        trial.write("w", cast_slice(&vec![HUGE; w.len()])).unwrap();
        trial.run(&plan, false).unwrap();
        assert!(trial.read("y").unwrap() == cast_slice::<u16, u8>(&expected), "at {place}");
    }
}

pub(super) fn task_sizes(regions: &Regions, repeats: usize, columns: Partition) -> Vec<usize> {
    let rows =
        (0..regions.count()).map(|index| regions.region(index).iter().map(|range| range.len()).product::<usize>());
    rows.flat_map(|rows| (0..repeats).flat_map(move |_| columns.iter().map(move |part| rows * part.len()))).collect()
}

/// The share of the time that threads are busy, if each takes the next task as it finishes one.
fn balance(sizes: &[usize], threads: usize) -> f64 {
    let mut busy = vec![0; threads];
    sizes.iter().for_each(|size| *busy.iter_mut().min().unwrap() += size);
    sizes.iter().sum::<usize>() as f64 / (threads * busy.iter().max().unwrap()) as f64
}

fn best<T>(choices: Vec<(f64, T)>) -> T {
    choices.into_iter().min_by(|a, b| a.0.total_cmp(&b.0)).unwrap().1
}

#[test]
fn work_is_split_evenly_for_few_cores_and_for_many() {
    for (threads, least) in [(2, 0.9), (6, 0.85), (16, 0.85), (64, 0.7)] {
        for (layer, batch) in LAYERS.into_iter().flat_map(|layer| [(layer, 1), (layer, 16)]) {
            let cpu = cpu(threads);
            let of = |pass| correlation(&problem(pass, batch, layer, ConvOptions::new()));
            let forward = of(Pass::Forward);
            let gradient = of(Pass::BackwardWeights);
            let by_weights = |method| best(weights::Blocking::best(&gradient, &cpu, method)).task_sizes(&gradient);
            let mut splits = vec![best(igemm::Blocking::best(&forward, &cpu, Word::F32)).task_sizes(&forward)];
            splits.extend((batch > 1).then(|| by_weights(weights::Method::Igemm)));
            if layer[3..] == [3, 1] && batch > 1 {
                splits.push(best(winograd::Blocking::best(&forward, &cpu)).task_sizes(&forward));
                splits.push(by_weights(weights::Method::Winograd));
            }
            let shares: Vec<_> = splits.iter().map(|sizes| balance(sizes, threads)).collect();
            assert!(
                shares.iter().all(|&share| share >= least),
                "{batch} of {layer:?} on {threads} threads: {shares:?}"
            );
        }
    }
}

#[test]
fn a_small_problem_stays_on_one_thread() {
    let of = correlation(&problem(Pass::Forward, 1, [72, 1, 96, 1, 1], ConvOptions::new()));
    assert_eq!(best(igemm::Blocking::best(&of, &cpu(64), Word::F32)).task_sizes(&of).len(), 1);
}

#[test]
fn no_workspace_is_much_larger_than_the_tensors() {
    for (layer, &pass) in LAYERS.into_iter().flat_map(|layer| Pass::ALL.iter().map(move |pass| (layer, pass))) {
        for (batch, threads) in [(1, 2), (1, 64), (256, 64)] {
            let problem = problem(pass, batch, layer, ConvOptions::new().allow_winograd(true));
            let candidates = Candidates::of(&problem, &Target::Cpu(cpu(threads))).offered;
            assert!(candidates.iter().all(|it| fits_workspace(&correlation(&problem), it.solution().workspace())));
        }
    }
}
