//! Lending a job to other cores. Both pools are this, and differ in how their helpers sleep.
//!
//! ```text
//! caller: take the turn; publish the job and open; run it; close; wait until no helper is inside
//! helper: if it is open, and new to this helper { enter; run the job; leave }
//! ```
//!
//! A caller never waits for a helper to wake: one that comes late finds the broadcast closed.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::sync::{AtomicBool, AtomicPtr, AtomicU32};

pub(super) type Job<'a> = &'a (dyn Fn() + Sync);

// The fields of `Broadcast::state`, from its lowest bits up.
/// How many helpers are running the job. It is a mask, and also the most that can be.
pub(super) const INSIDE: u32 = OPEN - 1;
/// Whether helpers may enter.
const OPEN: u32 = 1 << 12;
/// Whether a helper has gone to sleep, so that the next broadcast must wake it.
const ASLEEP: u32 = OPEN << 1;
/// The bits from here up count the broadcasts.
const EPOCH: u32 = ASLEEP << 1;

/// Idle helpers keep reading `state`, so it shares its cache lines with `job` alone.
#[repr(align(128))]
pub(super) struct Broadcast {
    state: AtomicU32,
    /// Points to the [`Job`] while the state is open or a helper is inside.
    job: AtomicPtr<()>,
    /// Set while a [`Turn`] exists.
    taken: Padded<AtomicBool>,
}

#[repr(align(128))]
struct Padded<T>(T);

/// The sole right to broadcast.
pub(super) struct Turn<'a>(&'a Broadcast);

/// One helper's side of a [`Broadcast`].
pub(super) struct Helper<'a> {
    broadcast: &'a Broadcast,
    /// The epochs that it last saw, and last worked in.
    seen: u32,
    served: Option<u32>,
}

/// Runs a function when it is dropped, so also after a panic.
pub(super) struct Finally<F: FnMut()>(pub F);

impl<F: FnMut()> Drop for Finally<F> {
    fn drop(&mut self) {
        self.0();
    }
}

impl Broadcast {
    super::sync::const_unless_loom! {
        pub fn new() -> Self {
            Self {
                state: AtomicU32::new(0),
                job: AtomicPtr::new(core::ptr::null_mut()),
                taken: Padded(AtomicBool::new(false)),
            }
        }
    }

    /// `None` while another caller has the turn.
    #[inline]
    pub fn try_turn(&self) -> Option<Turn<'_>> {
        // Acquire: pairs with the drop of the last turn, whose helpers have all left.
        (!self.taken.0.swap(true, Acquire)).then(|| Turn(self))
    }

    pub fn helper(&self) -> Helper<'_> {
        Helper { broadcast: self, seen: 0, served: None }
    }
}

impl Turn<'_> {
    /// Runs `job` here and on every helper that enters meanwhile. Even if it panics, all have left
    /// when this returns.
    ///
    /// `wake` is called once they can enter, with whether any has [gone to sleep](Helper::may_sleep).
    /// `relax` is called while they leave, with the number of earlier calls.
    #[inline]
    pub fn run(&mut self, job: Job, wake: impl FnOnce(bool), relax: impl Fn(u32)) {
        let state = &self.0.state;
        self.0.job.store((&raw const job).cast_mut().cast(), Relaxed);
        // Release: pairs with each helper's entering.
        let any_asleep = state.fetch_add(EPOCH | OPEN, Release) & ASLEEP != 0;
        let _close = Finally(|| {
            // Acquire, here and below: pairs with each helper's leaving.
            let (mut now, mut round) = (state.fetch_and(!OPEN, Acquire), 0u32);
            while now & INSIDE != 0 {
                relax(round);
                (now, round) = (state.load(Acquire), round.saturating_add(1));
            }
        });
        if any_asleep {
            // Acquire: pairs with `may_sleep`, so that `wake` sees whatever the sleeper saw.
            state.fetch_and(!ASLEEP, Acquire);
        }
        wake(any_asleep);
        job();
    }
}

impl Drop for Turn<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.taken.0.store(false, Release);
    }
}

impl Helper<'_> {
    /// Gives `run` the job that is open, unless this helper has had it. Returns whether it did.
    #[inline]
    pub fn try_help(&mut self, run: impl FnOnce(Job)) -> bool {
        let Broadcast { state, job, .. } = self.broadcast;
        // Acquire: pairs with the opening.
        let entered = state.fetch_update(Acquire, Relaxed, |now| {
            self.seen = now / EPOCH;
            let has_room = now & OPEN != 0 && now & INSIDE != INSIDE;
            (has_room && self.served != Some(self.seen)).then(|| now + 1)
        });
        if entered.is_err() {
            return false;
        }
        self.served = Some(self.seen);
        // Release: pairs with the closing.
        let _leave = Finally(|| _ = state.fetch_sub(1, Release));
        // SAFETY: entering acquired the pointer, and `Turn::run` keeps the job alive until every helper
        // that entered has left. `run` takes a job of any lifetime, so it cannot keep this one.
        run(unsafe { *job.load(Relaxed).cast::<Job>() });
        true
    }

    /// Asks the next broadcast to wake this helper. Returns `false` if one has begun since the last
    /// [`try_help`](Self::try_help). Both sides change the same word, so one of them sees the other.
    #[cfg(feature = "std")]
    pub fn may_sleep(&self) -> bool {
        self.broadcast.state.fetch_or(ASLEEP, Release) / EPOCH == self.seen
    }
}
