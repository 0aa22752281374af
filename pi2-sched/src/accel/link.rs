//! The device, and the works that are in flight on it.

use core::ops::{Deref, DerefMut};
use core::task::Poll;
use core::time::Duration;

use pi2_io::Stopwatch;
use pi2_kernels::BundleFormat;

use super::device::{Accelerator, Fault, Limits, Part, Support, Work};
use crate::ffn::job::Job;

/// More experts than a token is routed to.
const LONGEST_QUEUE: usize = 16;

pub(crate) enum Device {
    Static(&'static mut dyn Accelerator),
    #[cfg(feature = "std")]
    Owned(Box<dyn Accelerator>),
}

impl Deref for Device {
    type Target = dyn Accelerator;

    fn deref(&self) -> &Self::Target {
        match self {
            Self::Static(device) => &**device,
            #[cfg(feature = "std")]
            Self::Owned(device) => &**device,
        }
    }
}

impl DerefMut for Device {
    fn deref_mut(&mut self) -> &mut Self::Target {
        match self {
            Self::Static(device) => &mut **device,
            #[cfg(feature = "std")]
            Self::Owned(device) => &mut **device,
        }
    }
}

pub(super) struct Link {
    pub device: Device,
    pub limits: Limits,
    /// Whether the last poll ended waiting for the device.
    pub awaited: bool,
    /// The oldest first.
    in_flight: heapless::Deque<Part, LONGEST_QUEUE>,
    /// How long the oldest has been waited for.
    waited: Stopwatch,
}

impl Link {
    pub fn new(device: Device) -> Self {
        let limits = device.limits();
        let limits = Limits { queue: limits.queue.clamp(1, LONGEST_QUEUE), ..limits };
        Self {
            device,
            limits,
            awaited: false,
            in_flight: heapless::Deque::new(),
            waited: Stopwatch::default(),
        }
    }

    pub fn support(&self, format: BundleFormat) -> Option<Support> {
        (self.limits.mixed_encodings || !format.is_mixed()).then(|| self.device.support(format))?
    }

    pub fn is_full(&self) -> bool {
        self.in_flight.len() == self.limits.queue
    }

    pub fn submit(&mut self, work: &Work) -> Result<(), Fault> {
        self.device.submit(work)?;
        self.in_flight.push_back(work.part.clone()).map_err(|_| Fault::new("its queue overflowed"))
    }

    /// Adds the output of each work that is ready to `out`. It is `Ready` when none is left.
    pub fn collect(
        &mut self,
        job: &Job,
        now: Duration,
        out: &mut [f32],
    ) -> Result<Poll<()>, Fault> {
        self.retire(now, |part, output| {
            if output.len() != part.routed(job.routing).count() * job.width {
                return Err(Fault::new("its output has the wrong length"));
            }
            for (routed, output) in part.routed(job.routing).zip(output.chunks(job.width)) {
                routed.add(output, out);
            }
            Ok(())
        })
    }

    /// As `collect`, for outputs that nobody wants.
    pub fn drain(&mut self, now: Duration) -> Result<Poll<()>, Fault> {
        self.retire(now, |_, _| Ok(()))
    }

    fn retire(
        &mut self,
        now: Duration,
        mut take: impl FnMut(&Part, &[f32]) -> Result<(), Fault>,
    ) -> Result<Poll<()>, Fault> {
        self.awaited = false;
        while let Some(part) = self.in_flight.front().cloned() {
            let Poll::Ready(output) = self.device.poll() else {
                if self.waited.read(now, self.limits.timeout) > self.limits.timeout {
                    return Err(Fault::new("it did not answer in time"));
                }
                self.awaited = true;
                return Ok(Poll::Pending);
            };
            (_, self.waited) = (self.in_flight.pop_front(), Stopwatch::default());
            take(&part, output?)?;
        }
        Ok(Poll::Ready(()))
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.device.release();
    }
}
