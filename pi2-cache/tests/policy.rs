//! What the policy keeps, on seeded workloads.

mod common;

use common::{POLICIES, fetch, with_policy, with_segment};
use pi2_cache::{Lookup, Segment};

fn resident(cache: Segment) -> Vec<u32> {
    (0..cache.shape().keys()).filter(|&key| cache.contains(key)).collect()
}

/// Looks a key up, and says whether it was a hit.
fn hits(cache: Segment, key: u32) -> bool {
    let hit = cache.contains(key);
    drop(fetch(cache, key));
    hit
}

#[test]
fn a_cyclic_sweep_replaces_nothing() {
    for (keys, slots) in [(2, 1), (7, 3), (48, 12), (1000, 20), (1001, 500), (1440, 1400)] {
        for share in [None, Some(0.03), Some(0.125), Some(1.0)] {
            with_segment(keys, slots, 1, |cache| {
                if let Some(share) = share {
                    (0..keys).for_each(|key| cache.seed(key, share));
                }
                for key in (0..300).flat_map(|_| 0..keys) {
                    let cached = fetch(cache, key).is_some();
                    assert_eq!(cached, key < slots, "key {key} of {keys}, seeded {share:?}");
                }
            });
        }
    }
}

#[test]
fn a_scan_does_not_flush_the_working_set() {
    with_segment(2000, 100, 1, |cache| {
        (0..10).flat_map(|_| 0..100).chain(100..2000).for_each(|key| drop(fetch(cache, key)));
        assert!(resident(cache).into_iter().eq(0..100));
    });
}

#[test]
fn a_wrong_profile_is_forgotten() {
    with_segment(800, 100, 1, |cache| {
        for key in 0..100 {
            cache.seed(key, 1.0);
            drop(fetch(cache, key));
        }
        (0..250).flat_map(|_| 700..800).for_each(|key| drop(fetch(cache, key)));
        assert!(resident(cache).into_iter().eq(700..800));
    });
}

#[test]
fn only_lookups_count_as_uses() {
    with_segment(2, 1, 1, |cache| {
        drop(fetch(cache, 0));
        for _ in 0..1000 {
            assert!(cache.get(1).is_none() && !cache.contains(1) && cache.reserve(1).is_none());
        }
        assert!(fetch(cache, 1).is_none());
        assert!((0..10).any(|_| fetch(cache, 1).is_some()));
    });
}

#[test]
fn shares_out_of_range_are_clamped() {
    for (share, admitted) in [(f32::NAN, false), (-1.0, false), (7.0, true), (f32::INFINITY, true)]
    {
        with_segment(2, 1, 1, |cache| {
            cache.seed(0, 0.5);
            drop(fetch(cache, 0));
            cache.seed(1, share);
            assert_eq!(fetch(cache, 1).is_some(), admitted, "{share}");
        });
    }
}

#[test]
fn steady_traffic_comes_within_a_point_of_the_best_fixed_set() {
    const KEYS: u32 = 1000;
    const SLOTS: u32 = 300;
    // With and without a profile, and with keys used as rarely as an expert's.
    for (seeded, scale) in [(true, 1.0), (true, 0.25), (false, 1.0)] {
        with_segment(KEYS, SLOTS, 1, |cache| {
            let share = |key: u32| scale * (-8.0 * key as f32 / KEYS as f32).exp();
            if seeded {
                (0..KEYS).for_each(|key| cache.seed(key, share(key)));
            }
            let mut rng = fastrand::Rng::with_seed(1);
            let mut keys = (0..KEYS).rev().cycle().filter(|&key| rng.f32() < share(key));
            keys.by_ref().take(50_000).for_each(|key| drop(fetch(cache, key)));
            let (mut ours, mut best) = (0, 0);
            for key in keys.take(100_000) {
                ours += u32::from(hits(cache, key));
                best += u32::from(key < SLOTS);
            }
            assert!(ours + 1000 > best, "{ours} against {best}: seeded {seeded}, scale {scale}");
        });
    }
}

#[test]
fn heat_gives_back_the_seed() {
    for policy in POLICIES {
        with_policy(policy, 101, 10, 1, |cache| {
            (0..500).for_each(|step| cache.touch(step % 7, 1.0));
            (0..=101).for_each(|key| cache.seed(key, key as f32 / 100.0));
            assert!((0..101).all(|key| (cache.heat(key) - key as f32 / 100.0).abs() < 1e-4));
            assert_eq!(cache.heat(101), 0.0);
        });
    }
}

#[test]
fn touches_count_and_claims_do_not() {
    for policy in POLICIES {
        with_policy(policy, 100, 1, 1, |cache| {
            cache.touch(0, 1.0);
            assert!(cache.heat(0) > 0.0 && cache.is_empty());
            drop(fetch(cache, 0));
            let heat = cache.heat(0);
            assert!((0..1000).all(|_| matches!(cache.claim(1, 0.0), Lookup::Full)));
            assert!(matches!(cache.claim(0, 0.0), Lookup::Hit(_)));
            assert!(matches!(cache.claim(1, 9.0), Lookup::Fill(_)), "{policy:?}");
            assert_eq!((cache.heat(0), cache.heat(1)), (heat, 0.0));
            (0..1000).for_each(|_| cache.touch(1, 1.0));
            assert!(cache.heat(0) < heat, "time has passed");
        });
    }
}

#[test]
fn shrinking_keeps_the_hottest_and_spreads_ties() {
    for policy in POLICIES {
        with_policy(policy, 1000, 1000, 3, |cache| {
            for key in 0..1000 {
                drop(fetch(cache, key));
            }
            (0..1000).for_each(|key| cache.seed(key, if key >= 900 { 0.5 } else { 0.1 }));
            cache.shrink(400).unwrap();
            let kept = resident(cache);
            assert!(kept.iter().all(|&key| *cache.get(key).unwrap() == [key as u8; 3]));
            let in_layer = |layer| kept.iter().filter(|&&key| key / 100 == layer).count();
            assert_eq!((kept.len(), in_layer(9)), (400, 100));
            assert!((0..9).all(|layer| (31..=36).contains(&in_layer(layer))), "{kept:?}");
            assert!(cache.shrink(1001).is_err());
        });
    }
}
