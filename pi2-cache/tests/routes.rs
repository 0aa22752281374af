//! `Policy::Recent` on generated routes, against the replay benchmark's rivals.

mod common;
#[path = "../benches/replay/routes.rs"]
mod routes;

use common::{fetch, with_policy};
use pi2_cache::{Lookup, Policy, Segment};
use routes::{Rival, Routes, Token, replay, shipped};

const LAYERS: u32 = 12;

/// Each layer chooses the experts with the highest scores. A score is the sum of the expert's own
/// popularity, a topic that drifts, the token's word, and noise.
fn generate(experts: u32, chosen: usize, prompt: usize, answer: usize) -> Routes {
    let (keys, mut rng) = (LAYERS * experts, fastrand::Rng::with_seed(1));
    let mut words = fastrand::Rng::with_seed(2);
    let mut draw = || -> Vec<f32> { (0..keys).map(|_| rng.f32() + rng.f32() - 1.0).collect() };
    let (popularity, mut topic) = (draw(), draw());
    let vocabulary: Vec<_> = (0..100).map(|_| draw()).collect();
    let token = |index| {
        topic.iter_mut().zip(draw()).for_each(|(topic, new)| *topic = 0.95 * *topic + 0.3 * new);
        let (word, noise) = (&vocabulary[(100.0 * words.f32().powi(3)) as usize], draw());
        let score = |key: u32| {
            [&popularity, &topic, word, &noise].map(|part| part[key as usize]).iter().sum()
        };
        let layer = |layer| {
            let mut keys: Vec<u32> = (layer * experts..(layer + 1) * experts).collect();
            keys.sort_by(|&a, &b| f32::total_cmp(&score(b), &score(a)));
            keys[..chosen].to_vec()
        };
        Token { in_prompt: index < prompt, layers: (0..LAYERS).map(layer).collect() }
    };
    Routes { keys, tokens: (0..prompt + answer).map(token).collect() }
}

fn with_recent<R>(keys: u32, slots: u32, test: impl FnOnce(Segment) -> R) -> R {
    with_policy(Policy::Recent, keys, slots, 0, test)
}

#[test]
fn recent_beats_lru_and_decayed_frequency_at_every_size() {
    for (experts, chosen) in [(128, 6), (32, 8)] {
        let routes = generate(experts, chosen, 0, 300);
        let (keys, batches) = (routes.keys, routes.batches());
        for slots in [1, 3, 6, 12, 25, 40, 50].map(|percent| keys * percent / 100) {
            let ours = shipped(Policy::Recent, &batches, keys, slots).hits;
            let hits = |rival: Rival| rival.replay(&batches, keys, slots).hits;
            let decayed = [4.0, 16.0, 64.0].map(|half_life| hits(Rival::Decayed { half_life }));
            let (lru, limit) = (hits(Rival::Lru), hits(Rival::Belady));
            assert!(
                decayed.iter().all(|&theirs| ours > theirs) && ours > lru && ours <= limit,
                "{slots} of {keys}: {ours} against {decayed:?}, {lru} and {limit}"
            );
        }
    }
}

#[test]
fn steps_that_repeat_are_foreseen() {
    // Four tokens in turn. Each of a layer's four experts serves two in a row, so all are used
    // equally often, and of the two just used only one is needed next.
    let token = |index: u32| Token {
        in_prompt: false,
        layers: (0..LAYERS)
            .map(|layer| [0, 1].map(|n| layer * 4 + (index + n) % 4).into())
            .collect(),
    };
    let routes = Routes { keys: LAYERS * 4, tokens: (0..300).map(token).collect() };
    let (keys, batches) = (routes.keys, routes.batches());
    let ours = shipped(Policy::Recent, &batches, keys, LAYERS).hits;
    let limit = Rival::Belady.replay(&batches, keys, LAYERS).hits;
    assert!(ours * 10 > limit * 9, "{ours} against {limit}");
}

#[test]
fn a_prompt_warms_every_layer_for_the_answer() {
    let routes = generate(128, 6, 200, 8);
    let (slots, batches) = (routes.keys / 4, routes.batches());
    let (prompt, answer) = batches.split_at(LAYERS as usize);
    with_recent(routes.keys, slots, |cache| {
        replay(cache, prompt);
        let cached = |layer| (0..128).filter(|expert| cache.contains(layer * 128 + expert)).count();
        let counts: Vec<_> = (0..LAYERS).map(cached).collect();
        assert!(counts.iter().all(|count| (24..=42).contains(count)), "{counts:?}");
        let cold = shipped(Policy::Recent, answer, routes.keys, slots);
        assert!(2 * replay(cache, answer).hits > 3 * cold.hits);
    });
}

#[test]
fn restored_heats_give_a_warm_start() {
    let routes = generate(128, 6, 0, 108);
    let (keys, batches) = (routes.keys, routes.batches());
    let (first_run, second_run) = batches.split_at(100 * LAYERS as usize);
    let (mut saved, carried_on) = with_recent(keys, keys / 4, |cache| {
        replay(cache, first_run);
        let saved: Vec<_> = (0..keys).map(|key| (cache.heat(key), key)).collect();
        (saved, replay(cache, second_run).hits)
    });
    saved.sort_by(|a, b| b.0.total_cmp(&a.0));
    with_recent(keys, keys / 4, |cache| {
        for (heat, key) in saved {
            cache.seed(key, heat);
            drop(cache.reserve(key).map(|ticket| ticket.publish()));
        }
        assert!(replay(cache, second_run).hits * 100 > carried_on * 93);
    });
}

#[test]
fn a_miss_spares_the_keys_of_its_batch_and_those_read_ahead() {
    with_recent(100, 2, |cache| {
        drop(fetch(cache, 11));
        let Lookup::Fill(ahead) = cache.claim(20, 1.0) else { panic!("a slot is free") };
        drop(ahead.publish());
        cache.seed(10, 1.0);
        cache.seed(30, 1.0);
        [10, 11].into_iter().for_each(|key| cache.touch(key, 1.0));
        assert!(matches!(cache.claim(10, 0.0), Lookup::Full));
        assert!(cache.contains(11) && cache.contains(20));
        assert!(fetch(cache, 30).is_some(), "a later batch may evict them");
    });
}

#[test]
fn routes_are_read_by_column_name() {
    let head = "# n_layer=2 n_expert=4\nturn,phase,step,layer,slot,expert\n";
    let routes = Routes::parse(&format!("{head}0,0,5,1,0,3\n0,1,6,0,0,2\n0,0,5,1,1,0\n")).unwrap();
    let tokens: Vec<_> = routes.tokens.into_iter().map(|it| (it.in_prompt, it.layers)).collect();
    assert_eq!(tokens, [(true, vec![vec![], vec![7, 4]]), (false, vec![vec![2], vec![]])]);
    let error = Routes::parse(&format!("{head}0,1,0,0,0,4\n")).err();
    assert_eq!(error.as_deref(), Some("line 3 has no `expert` below 4"));
}
