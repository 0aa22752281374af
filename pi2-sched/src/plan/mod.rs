//! Choosing how to use a device, and predicting the speed that follows.
//!
//! [`Plan::new`] is a pure function of a [`Device`], a model's [`Profile`] and the caller's
//! [`Limits`], unless those leave the memory to this machine's [default](Config::memory). Nothing that
//! it chooses can change a result. The kernel set can, so it is chosen apart and once, by [`KernelSpeed`].
//!
//! ```no_run
//! # #[cfg(feature = "std")] {
//! use pi2_sched::plan::{Device, Limits, Plan, Profile};
//! use pi2_sched::{Config, Engine, Pool, io};
//!
//! let mut pack = io::Pack::open_file("model.pi2", io::Backend::Auto)?;
//! let config = Config::default().memory(2 << 30);
//! let device = Device::probe(pack.reader_mut(), pi2_sched::kernels::Kernels::detect())?;
//! let profile = Profile::of(&mut pack, &config)?.dense_bytes(800 << 20);
//! let plan = Plan::new(&device, &profile, &Limits::new(config))?;
//! println!("{:.1} tok/s", plan.forecast.tokens_per_second());
//!
//! let (engine, pool) = (Engine::load(pack, &plan.config)?, Pool::new(plan.threads));
//! # }
//! # Ok::<(), pi2_sched::Error>(())
//! ```

#[cfg(feature = "std")]
mod bench;
mod device;
mod experts;
pub(crate) mod footprint;
mod forecast;
mod kernels;
#[cfg(feature = "std")]
mod probe;
mod profile;
#[cfg(feature = "std")]
mod timed;

pub use device::Device;
pub(crate) use footprint::Footprint;
pub use forecast::Forecast;
pub use kernels::KernelSpeed;
pub use profile::Profile;

use crate::config::Config;
use crate::error::Error;

/// Something more elaborate is chosen only if it is expected to be this much faster.
const WORTHWHILE: f64 = 1.03;
/// The deepest queue that is chosen. With half of it, a step of many reads is a tenth slower.
const QUEUE_DEPTH: usize = 256;
/// Gaps that span whole bundles, for a device that runs out of requests before bandwidth.
const WIDE_GAPS: [u32; 3] = [16 << 10, 32 << 10, 64 << 10];

/// What the caller has decided. The planner chooses the rest.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Limits {
    /// The memory, and any other setting that has been given.
    pub config: Config,
    /// The tokens that are decoded together.
    pub batch: usize,
    /// The workers, if they are not to be chosen.
    pub threads: Option<usize>,
    /// Whether the caller will [prefetch](crate::Engine::prefetch), if that is not to be chosen.
    pub lookahead: Option<bool>,
}

impl Limits {
    /// One token at a time within `config`.
    pub fn new(config: Config) -> Self {
        Self { config, batch: 1, threads: None, lookahead: None }
    }
}

/// How memory, cores and reads are used on one device.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Plan {
    /// For [`Engine::load`](crate::Engine::load). [`Engine::follow`](crate::Engine::follow) takes its
    /// settings for reads.
    pub config: Config,
    /// How the memory is split.
    pub footprint: Footprint,
    /// The workers to use. A [`Pool`](crate::Pool) puts them on the fastest cores.
    pub threads: usize,
    /// Whether to [prefetch](crate::Engine::prefetch) each layer before its attention.
    pub lookahead: bool,
    /// The share of the neurons that the forecast expects an accelerator to take.
    pub accelerator_share: f64,
    /// What a step of decoding is expected to cost.
    pub forecast: Forecast,
}

impl Plan {
    /// The fastest plan within `limits`.
    ///
    /// # Errors
    /// [`Error::Memory`] if the budget is too small, naming the least that works, and
    /// [`Error::Invalid`] for a device or a configuration that makes no sense.
    pub fn new(device: &Device, profile: &Profile, limits: &Limits) -> Result<Self, Error> {
        device.check()?;
        let (given, extents) = (limits.config, profile.extents);
        if given.predictors != extents.predictors {
            return Err(Error::Invalid(
                "a profile must be made with the predictors that are planned for",
            ));
        }
        // Bytes cost less than a request for as long as they take no more of the channel.
        let free_bytes = device.flash.per_request.as_secs_f64() * device.flash.bandwidth as f64;
        let merge_gap = given.merge_gap.unwrap_or((free_bytes as u32).min(extents.merge_gap));
        let queue_depth = given.queue_depth.unwrap_or(device.flash.queue_depth.min(QUEUE_DEPTH));
        let with_gap = |gap| {
            let config = given.merge_gap(gap).queue_depth(queue_depth);
            Self::fastest(device, profile, &Limits { config, ..*limits })
        };
        // A wide gap needs larger buffers, which the budget may not hold.
        let wide = WIDE_GAPS.into_iter().filter(|_| given.merge_gap.is_none());
        Ok(wide.flat_map(with_gap).fold(with_gap(merge_gap)?, Self::or))
    }

    /// The fastest with the merge gap and the queue of `limits`.
    fn fastest(device: &Device, profile: &Profile, limits: &Limits) -> Result<Self, Error> {
        let config = limits.config;
        let footprint = Footprint::new(profile.extents.widened(config.gap()), &config)?;
        footprint.require_budget()?;

        let evaluate = |threads, two_phase, lookahead| {
            let mut plan = Self {
                config: config.two_phase(two_phase),
                footprint,
                threads,
                lookahead,
                accelerator_share: device.accelerator_speed / (1.0 + device.accelerator_speed),
                forecast: Forecast::default(),
            };
            plan.forecast = Forecast::of(&plan, device, profile, limits.batch.max(1));
            plan
        };
        let threads = either(limits.threads, [device.big_cores, device.cores()]);
        // The engine itself stops reading whole experts ahead where that does not pay.
        let experts_on_flash = profile.experts.all > 0.0 && footprint.paged_bytes() > 0;
        let lookahead = limits.lookahead.or(experts_on_flash.then_some(true));
        let mut best =
            evaluate(threads[0], config.two_phase == Some(true), lookahead == Some(true));
        for threads in threads {
            for lookahead in either(lookahead, [false, true]) {
                for two_phase in either(config.two_phase, [false, true]) {
                    best = best.or(evaluate(threads, two_phase, lookahead));
                }
            }
        }
        Ok(best)
    }

    /// This plan, unless a more `elaborate` one is worth it.
    fn or(self, elaborate: Self) -> Self {
        let [rate, other] = [self, elaborate].map(|plan| plan.forecast.tokens_per_second());
        if other > WORTHWHILE * rate { elaborate } else { self }
    }

    /// Its choice of [`Config::two_phase`].
    pub fn two_phase(&self) -> bool {
        self.config.two_phase == Some(true)
    }

    /// Its choice of [`Config::merge_gap`].
    pub fn merge_gap(&self) -> u32 {
        self.config.gap()
    }

    /// Its choice of [`Config::queue_depth`].
    pub fn queue_depth(&self) -> usize {
        self.config.queue_depth.unwrap_or(QUEUE_DEPTH)
    }
}

fn either<T: Copy>(given: Option<T>, choices: [T; 2]) -> [T; 2] {
    given.map_or(choices, |given| [given; 2])
}
