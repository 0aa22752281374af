use pi2_kernels::Kernels;

/// How an [`Engine`](crate::Engine) is set up.
///
/// Only [`kernels`](Self::kernels) and [`predictors`](Self::predictors) can change a result. The
/// rest decide where bytes live and when they move.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Config {
    pub(crate) kernels: Kernels,
    pub(crate) predictors: bool,
    pub(crate) max_batch: usize,
    pub(crate) memory: Option<u64>,
    pub(crate) cache: Option<CacheSize>,
    pub(crate) buffers: Option<usize>,
    pub(crate) hot_share: Option<f32>,
    pub(crate) merge_gap: Option<u32>,
    pub(crate) two_phase: Option<bool>,
    pub(crate) queue_depth: Option<usize>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum CacheSize {
    Bytes(u64),
    Share(f64),
}

impl Default for Config {
    fn default() -> Self {
        Self {
            kernels: Kernels::detect(),
            predictors: true,
            max_batch: Self::DEFAULT_MAX_BATCH,
            memory: None,
            cache: None,
            buffers: None,
            hot_share: None,
            merge_gap: None,
            two_phase: None,
            queue_depth: None,
        }
    }
}

impl Config {
    /// The default of [`max_batch`](Self::max_batch).
    pub const DEFAULT_MAX_BATCH: usize = 128;
    const MERGE_GAP: u32 = 4096;

    /// The kernels to compute with. The default is [`Kernels::detect`].
    pub fn kernels(self, kernels: Kernels) -> Self {
        Self { kernels, ..self }
    }

    /// Whether to load the pack's predictors. Without them every neuron is selected.
    pub fn predictors(self, predictors: bool) -> Self {
        Self { predictors, ..self }
    }

    /// The most tokens in one call, which sizes the scratch. The default is 128.
    pub fn max_batch(self, tokens: usize) -> Self {
        Self { max_batch: tokens.max(1), ..self }
    }

    /// The most bytes for everything: predictors, scratch, read buffers and the cache. Unless it
    /// is given a size, the cache takes what is left.
    ///
    /// An engine that maps its own memory has a default of nine tenths of what is free at set-up, within
    /// any container's limit (`host::default_budget`). For one that is given an arena, that is the limit.
    pub fn memory(self, bytes: u64) -> Self {
        Self { memory: Some(bytes), ..self }
    }

    /// The bytes of weights to keep in RAM. Zero works. The default is as many as fit. A size that
    /// does not fit in [`memory`](Self::memory) is refused; one that does not fit in the default budget
    /// is reduced. A [mapped](crate::Footprint::is_mapped) model has no cache, whatever is asked for.
    pub fn cache_bytes(self, bytes: u64) -> Self {
        Self { cache: Some(CacheSize::Bytes(bytes)), ..self }
    }

    /// The same as a share of all the FFNs' weights, from 0 to 1.
    pub fn cache_share(self, share: f64) -> Self {
        Self { cache: Some(CacheSize::Share(share)), ..self }
    }

    /// The size of the buffers that reads land in, which bounds how much can be in flight. The
    /// default is at most an eighth of the weights that stay on flash, unless that is too little
    /// for one cluster or three whole experts.
    pub fn buffer_bytes(self, bytes: usize) -> Self {
        Self { buffers: Some(bytes), ..self }
    }

    /// The share of the cache, from 0 to 1, that always holds the profile's most frequent
    /// clusters. The rest follows use, neuron by neuron. The default is three quarters, all where
    /// every token needs every neuron, and none if a predictor has no profile. Lower it if you make
    /// selections of your own. Whole experts always follow use.
    pub fn hot_share(self, share: f32) -> Self {
        Self { hot_share: Some(share), ..self }
    }

    /// Two missing bundles with at most this many bytes between them become one read. The default
    /// is 4096.
    pub fn merge_gap(self, bytes: u32) -> Self {
        Self { merge_gap: Some(bytes.min(1 << 20)), ..self }
    }

    /// Whether to read the rest of a missing bundle only once its gate has fired. That saves bytes
    /// and costs requests, so it pays on flash limited by bandwidth. The default is one read.
    pub fn two_phase(self, two_phase: bool) -> Self {
        Self { two_phase: Some(two_phase), ..self }
    }

    /// The most requests to keep at the device. By default the pack's reader keeps its own setting.
    pub fn queue_depth(self, requests: usize) -> Self {
        Self { queue_depth: Some(requests.max(1)), ..self }
    }

    pub(crate) fn gap(&self) -> u32 {
        self.merge_gap.unwrap_or(Self::MERGE_GAP)
    }
}
