//! The device, and the works that are in flight on it.

use core::ops::{Deref, DerefMut};
use core::task::Poll;
use core::time::Duration;

use crate::accel::device::{Accelerator, Fault, Limits, Part, Work};
use crate::ffn::job::Job;

/// More experts than a token is routed to.
const LONGEST_QUEUE: usize = 16;

pub(super) enum Device {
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
    flights: [Part; LONGEST_QUEUE],
    len: usize,
    /// When the oldest was first found not to be ready.
    late_since: Option<Duration>,
}

impl Link {
    pub fn new(device: Device) -> Self {
        let limits = device.limits();
        let limits = Limits { queue: limits.queue.clamp(1, LONGEST_QUEUE), ..limits };
        Self {
            device,
            limits,
            awaited: false,
            flights: Default::default(),
            len: 0,
            late_since: None,
        }
    }

    pub fn is_full(&self) -> bool {
        self.len == self.limits.queue
    }

    pub fn submit(&mut self, work: &Work) -> Result<(), Fault> {
        self.device.submit(work)?;
        self.flights[self.len] = work.part.clone();
        self.len += 1;
        Ok(())
    }

    /// Adds the output of each work that is ready to `out`. It is `Ready` when none is left.
    pub fn collect(
        &mut self,
        job: &Job,
        now: Duration,
        out: &mut [f32],
    ) -> Result<Poll<()>, Fault> {
        self.retire(now, |part, output| {
            if output.len() != part.taken(job.routing).count() * job.width {
                return Err(Fault::new("its output has the wrong length"));
            }
            for (taken, output) in part.taken(job.routing).zip(output.chunks(job.width)) {
                let out = &mut out[taken.token * job.width..][..job.width];
                out.iter_mut().zip(output).for_each(|(out, value)| *out += taken.weight * value);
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
        while self.len > 0 {
            let Poll::Ready(output) = self.device.poll() else {
                if now.saturating_sub(*self.late_since.get_or_insert(now)) > self.limits.timeout {
                    return Err(Fault::new("it did not answer in time"));
                }
                self.awaited = true;
                return Ok(Poll::Pending);
            };
            self.flights[..self.len].rotate_left(1);
            (self.len, self.late_since) = (self.len - 1, None);
            take(&self.flights[self.len], output?)?;
        }
        Ok(Poll::Ready(()))
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.device.release();
    }
}
