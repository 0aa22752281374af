//! The token path allocates nothing, on any of its threads.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::Barrier;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use pi2_sched::*;

use crate::model::*;

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;
static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    /// Other tests run beside this one, so only its own threads count.
    static WATCHED: Cell<bool> = const { Cell::new(false) };
}

// SAFETY: everything is passed on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(WATCHED.get().into(), Relaxed);
        // SAFETY: the caller's promises hold for this call too.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[test]
fn calls_allocate_nothing() {
    [EXPERTS, WHOLE].into_iter().for_each(allocates_nothing);
}

fn allocates_nothing(shape: Shape) {
    let (model, folder) =
        (Model::new(shape), tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
    let path = folder.path().join("model.pi2");
    std::fs::write(&path, &model.image).unwrap();
    let mut engine =
        Engine::open(path, &Config::default().cache_share(0.3).two_phase(true)).unwrap();
    let batches: Vec<_> =
        (0..20).map(|step| model.batch(step % 2, [1, 64, 3][step % 3], step as u64)).collect();
    let (pool, both, mut out) = (Pool::new(2), Barrier::new(2), vec![0.0; 64 * EXPERTS.width]);
    ALLOCATIONS.store(0, Relaxed);
    pool.broadcast(&|| {
        both.wait();
        WATCHED.set(true);
    });

    for batch in &batches {
        engine.prefetch(batch.call(), &pool).unwrap();
        engine.run(batch.call(), &mut out[..batch.input.len()], &pool).unwrap();
    }
    assert_eq!(ALLOCATIONS.load(Relaxed), 0);
    assert!(engine.stats().misses > 0);
    drop(std::hint::black_box(Box::new(1)));
    assert_eq!(ALLOCATIONS.load(Relaxed), 1, "the counter itself works");
    WATCHED.set(false);
}
