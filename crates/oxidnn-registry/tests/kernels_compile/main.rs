//! Compiles the GPU kernels with NVRTC, which needs no GPU. None may draw a warning, and tuned ones must not spill.
//!
//! A thorough run compiles every tuned kernel that default plans choose for the GPU gate's workload, since spills come with real
//! sizes. To those it adds the fewest variants from each op's random problems that give each setting of each kernel every
//! kind of value that it takes. Portable kernels differ little between architectures, and their spills do not count. So only
//! sm_90a takes them, without the optimiser, and `sample` compiles one variant of each in full. Any other run takes a
//! sample of those variants, with at least one of every kernel.
//!
//! `OXIDNN_OPS=a,b` limits this to some ops, among which `workload` and `huge` count. `OXIDNN_WORKLOAD=FILE` names another
//! workload, and `--nocapture` shows each tuned kernel's registers and spills.

mod amd;
mod sample;
mod spills;

use std::collections::{BTreeMap, BTreeSet};

use oxidnn_check::{Selftest, is_thorough, is_wanted, kernels_for_checking, sampled, skip};
use oxidnn_core::cpu::Pool;
use oxidnn_core::device::Target;
use oxidnn_core::gpu::{Feature, GpuInfo, Kernel};
use oxidnn_core::plan::{Candidate, Candidates, GpuReference};
use oxidnn_cuda::{CudaCompiler, Nvrtc};
use oxidnn_miopen::{bases, log};
use oxidnn_registry::OPS;

const GATE_WORKLOAD: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../bench/gate/workload.txt");

/// Lists what compiling a kernel would exercise.
fn features(kernel: &Kernel) -> Vec<String> {
    let entry = kernel.entry();
    let feature = |(name, value): (&str, String)| match value.parse::<i64>() {
        // Sizes select code only by being none, one or several.
        Ok(number) => format!("{entry} {name} {}", number.min(2)),
        Err(_) if name == "ACTIVATION" => format!("{name} {value}"),
        Err(_) => format!("{entry} {name} {value}"),
    };
    // A list of post-ops selects code by each word in it, and not by their combination.
    let words = |(name, value): (&'static str, String)| match name {
        "POST_OPS" | "BEFORE_SAVE" | "AFTER_SAVE" => {
            Vec::from_iter(value.split(['<', '>', ',']).map(|word| (name, word.trim().to_owned())))
        }
        _ => vec![(name, value)],
    };
    kernel.settings().flat_map(words).map(feature).collect()
}

/// Adds to `chosen` until every feature of `kernels` is covered, each time the kernel with the most that are not.
fn cover<'a>(chosen: &mut Vec<&'a Kernel>, kernels: impl Iterator<Item = &'a Kernel>) {
    let distinct: BTreeMap<_, _> = kernels.map(|kernel| (features(kernel), kernel)).collect();
    let mut left = Vec::from_iter(distinct);
    let mut covered = BTreeSet::from_iter(chosen.iter().flat_map(|kernel| features(kernel)));
    loop {
        for (features, _) in &mut left {
            features.retain(|feature| !covered.contains(feature));
        }
        left.retain(|(features, _)| !features.is_empty());
        let Some((features, kernel)) = left.iter().max_by_key(|(features, _)| features.len()) else { return };
        covered = features.iter().cloned().collect();
        chosen.push(kernel);
    }
}

fn workload_or(default: &str) -> String {
    std::env::var("OXIDNN_WORKLOAD").unwrap_or(default.into())
}

/// Returns the solution that an untuned plan chooses for each pass of a workload.
fn default_choices(path: &str, target: &Target) -> Vec<Candidate> {
    let workload = std::fs::File::open(path).and_then(log::read).unwrap_or_else(|why| panic!("{path}: {why}"));
    let mut choices = Vec::new();
    for entry in workload.entries {
        let job = bases::parse(&entry.words.unwrap(), Default::default());
        let job = job.unwrap_or_else(|why| panic!("{path}:{}: {}", entry.line, why.message()));
        for step in job.steps {
            let best = Candidates::of(&*step.case.problem, target).offered.into_iter().next();
            choices.push(best.unwrap_or_else(|| panic!("{path}:{}: no solver takes this line", entry.line)));
        }
    }
    choices
}

/// Compiles a kernel, and says what is wrong with it.
fn compile(compiler: &CudaCompiler, kernel: &Kernel) -> Result<(), String> {
    let log = compiler.compile_with_log(kernel).map_err(|error| error.to_string())?.log;
    // The assembler says "Potential Performance Loss" when it has to serialise wgmma or ignore setmaxnreg.
    if log.contains("warning") || log.contains("Performance Loss") {
        return Err(format!("{kernel}\n{log}"));
    }
    if !spills::is_tuned(kernel) {
        return Ok(());
    }
    let usage = log.lines().filter(|line| line.contains("spill") || line.contains("Used")).map(str::trim);
    println!("{kernel}\n    {}", Vec::from_iter(usage).join("; "));
    spills::check(kernel, &log)
}

/// Draws `count` problems for each op, and adds the huge ones.
fn random_problems(count: usize) -> Vec<Selftest> {
    let ops = OPS.iter().filter(|(name, _)| is_wanted(name));
    let mut tests: Vec<_> = ops.map(|&(_, generator)| Selftest::draw(generator, 1, count).unwrap()).collect();
    tests.extend(is_wanted("huge").then(|| Selftest::of(oxidnn_registry::huge_cases().unwrap())));
    tests
}

/// What holds the kernels of every solution of some problems, and those that check them.
struct Listing {
    candidates: Vec<Candidate>,
    references: Vec<Box<dyn GpuReference>>,
    helpers: Vec<Kernel>,
}

impl Listing {
    fn new(tests: &[Selftest], target: &Target) -> Self {
        let problems = || tests.iter().flat_map(Selftest::cases).map(|case| &*case.problem);
        Self {
            candidates: tests.iter().flat_map(|test| test.candidates(target)).flatten().collect(),
            references: problems().filter_map(|problem| problem.gpu_reference()).collect(),
            helpers: problems().flat_map(kernels_for_checking).collect(),
        }
    }

    fn kernels(&self) -> impl Iterator<Item = &Kernel> {
        let own = self.candidates.iter().flat_map(|candidate| candidate.solution().kernels());
        own.chain(self.references.iter().flat_map(|reference| reference.kernels())).chain(&self.helpers)
    }
}

/// Gives `take` the kernels of a [`Listing`].
fn with_kernels(tests: &[Selftest], target: &Target, take: impl FnOnce(Vec<&Kernel>)) {
    take(Listing::new(tests, target).kernels().collect());
}

fn compile_for(gpu: GpuInfo) {
    let compiler = match Nvrtc::any() {
        Ok(_) => CudaCompiler::new(gpu.clone()).unwrap(),
        Err(why) if std::env::var_os("OXIDNN_NVRTC").is_none() => return skip("compiling the GPU kernels", &why),
        Err(why) => panic!("{why}"),
    };
    let target = Target::Gpu(gpu.clone());
    let defaults =
        if is_wanted("workload") { default_choices(&workload_or(GATE_WORKLOAD), &target) } else { Vec::new() };
    let tuned_defaults = defaults.iter().flat_map(|it| it.solution().kernels()).filter(|it| spills::is_tuned(it));
    let distinct = BTreeMap::from_iter(tuned_defaults.map(|kernel| (kernel.to_string(), kernel)));
    with_kernels(&random_problems(if is_thorough() { 400 } else { 100 }), &target, |all| {
        let mut kernels = Vec::from_iter(distinct.into_values());
        let takes_portable = gpu.has(Feature::Wgmma);
        cover(&mut kernels, all.into_iter().filter(|kernel| takes_portable || spills::is_tuned(kernel)));
        assert!(!kernels.is_empty() || !takes_portable);
        assert_no_faults(&sample_of_each(kernels), |kernel| compile(&compiler, kernel));
    });
}

/// Some variants of each entry point. Naming ops asks for all of theirs.
fn sample_of_each(kernels: Vec<&Kernel>) -> Vec<&Kernel> {
    const PERIOD: usize = 16;
    if std::env::var_os("OXIDNN_OPS").is_some() {
        return kernels;
    }
    let mut variants = BTreeMap::<_, Vec<_>>::new();
    for kernel in kernels {
        variants.entry((kernel.entry(), spills::is_tuned(kernel))).or_default().push(kernel);
    }
    variants.into_values().flat_map(|variants| sampled(variants, PERIOD, 0)).collect()
}

fn assert_no_faults<T: Sync>(kernels: &[T], check: impl Fn(&T) -> Result<(), String> + Sync) {
    let pool = Pool::new(std::thread::available_parallelism().map_or(1, usize::from));
    let outcomes = pool.map(kernels.len(), |index| check(&kernels[index]));
    let faults: Vec<_> = outcomes.into_iter().filter_map(Result::err).collect();
    let first = faults[..faults.len().min(8)].join("\n");
    assert!(faults.is_empty(), "{} of {} kernels have faults; the first are:\n{first}", faults.len(), kernels.len());
}

#[test]
fn for_sm_80() {
    compile_for(oxidnn_backends::target("a100").unwrap());
}

#[test]
fn for_sm_90a() {
    compile_for(oxidnn_backends::target("h100").unwrap());
}
