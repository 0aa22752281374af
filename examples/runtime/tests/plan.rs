//! Plans, samples side by side, and traces, on tiny models.

mod support;

use serde_json::{Value, json};
use support::{Fixture, PROMPT, Setup, text};

fn phone(setup: &Setup, flash_gb_s: f64) -> String {
    let profile = json!({
        "big_cores": 2, "memory_gb_s": 40, "flash_gb_s": flash_gb_s, "flash_reads_s": 250_000,
        "flash_latency_us": 80, "flash_queue_depth": 32,
    });
    setup.file("phone.json", profile.to_string())
}

#[test]
fn samples_side_by_side_equal_samples_drawn_alone() {
    // The long prompt fills a span of the keys and values, which the samples then share.
    let long = PROMPT.repeat(5);
    for (family, prompt) in [("llama2", &*long), ("llama2", PROMPT), ("opt", "Hi"), ("t5", PROMPT)]
    {
        let setup = Setup::new(family);
        let context = if family == "llama2" { "400" } else { "80" };
        // Vector kernels round a sparse sum by the neurons beside it, which the batch decides.
        let kernels: &[&str] = if family == "llama2" { &[] } else { &["--kernels", "portable"] };
        let options = [&[prompt, "--temp", "3", "--ctx", context], kernels].concat();
        let run = |args: &[&str]| setup.run(&[&options, args].concat());
        let together = run(&["--samples", "3", "--seed", "7", "--cache", "20%"]);
        let samples = together["samples"].as_array().unwrap();
        for (sample, seed) in samples.iter().zip(["7", "8", "9"]) {
            let alone = run(&["--seed", seed]);
            assert_eq!((&sample["tokens"], &sample["text"]), (&alone["tokens"], &alone["text"]));
            assert_eq!(alone["samples"], json!([sample]));
        }
        assert_eq!((samples.len(), &samples[0]["text"]), (3, &together["text"]));
        assert_ne!(samples[0]["tokens"], samples[1]["tokens"]);
    }
}

#[test]
fn samples_share_their_reads() {
    // Its embeddings are tied, so that only the FFNs are read.
    let setup = Setup::new("llama3");
    let bench = |samples| {
        let args = ["bench", text(&setup.pack), "-p", "0", "-n", "4", "--cache", "0"];
        setup.pi2.json(&[&args[..], &["--samples", samples]].concat())
    };
    let (one, four) = (bench("1"), bench("4"));
    assert_eq!((&four["decode_tokens"], &four["flash_bytes"]), (&16.into(), &one["flash_bytes"]));
    assert_eq!((&one["sample_count"], &four["sample_count"]), (&1.into(), &4.into()));
}

#[test]
fn no_plan_changes_the_logits() {
    for family in ["relu_llama", "mixtral", "falcon_7b"] {
        let setup = Setup::new(family);
        let (plain, device) = (setup.run(&[PROMPT]), phone(&setup, 4.0));
        for settings in [
            &["--lookahead", "true"][..],
            &["--two-phase", "true", "--queue-depth", "1"],
            &["--device", &device, "--simulate", "ufs4", "--lock"],
        ] {
            let run = setup.run(&[&[PROMPT, "--cache", "10%"], settings].concat());
            assert_eq!(run["logits_hash"], plain["logits_hash"], "{family} {settings:?}");
            // Only the first guess is sure to be read: the rest depend on how long reads take.
            assert!(settings[0] != "--lookahead" || run["prefetched"].as_u64() > Some(0), "{run}");
            assert_eq!(run["simulated"] == "ufs4", settings[0] == "--device");
        }
    }
}

#[test]
fn a_planned_run_tries_lookahead_in_alternate_layers_unless_it_is_told() {
    let setup = Setup::new("relu_llama");
    let (device, trace) = (phone(&setup, 4.0), setup.file("trace.json", ""));
    let looking_ahead = |settings: &[&str]| {
        let planned = ["--cache", "10%", "--device", &device, "--trace", &trace];
        let bench = ["bench", text(&setup.pack), "-p", "0", "-n", "2", "--no-warmup"];
        setup.pi2.json(&[&bench[..], &planned, settings].concat());
        let events: Vec<Value> = serde_json::from_slice(&std::fs::read(&trace).unwrap()).unwrap();
        let events = events.iter().filter(|it| it["name"] == "look ahead");
        Vec::from_iter(events.map(|it| it["args"]["layer"].as_u64().unwrap()))
    };
    let always = looking_ahead(&["--lookahead", "true"]);
    let mut layers = always[..always.len() / 2].to_vec();
    layers.sort_by_key(|layer| layer % 2);
    assert!(layers.len() > 1);
    assert_eq!(looking_ahead(&[]), layers);
    assert!(looking_ahead(&["--lookahead", "false"]).is_empty());
}

#[test]
fn a_plan_follows_a_written_profile_and_the_budget() {
    let setup = Setup::new("llama2");
    let plan = |flash| {
        let device = phone(&setup, flash);
        setup.pi2.json(&["plan", text(&setup.pack), "--device", &device, "--cache", "25%"])
    };
    let rate = |plan: &Value| plan["decode_tok_s"].as_f64().unwrap();
    let (fast, slow) = (plan(4.0), plan(0.01));
    assert!(rate(&fast) > 2.0 * rate(&slow), "{fast} {slow}");
    assert_eq!((&slow["threads"], &slow["queue_depth"]), (&2.into(), &32.into()));
    let rates: Vec<_> = slow["budgets"].as_array().unwrap().iter().map(rate).collect();
    assert!(rates.is_sorted() && rates[0] < rates[rates.len() - 1], "{rates:?}");

    let refuse = |device: &str, more: &[&str], expected| {
        setup
            .pi2
            .error(&[&["plan", text(&setup.pack), "--device", device], more].concat(), expected)
    };
    refuse(&phone(&setup, 4.0), &["--memory", "1 MiB"], "the smallest that works");
    refuse(&phone(&setup, 0.0), &[], "bandwidth");
    refuse(&setup.file("typo.json", r#"{"big_core": 2}"#), &[], "big_core");
}

#[test]
fn a_plan_assumes_what_run_does() {
    let mut fixture = Fixture::load("llama2");
    fixture.configs[0]["max_position_embeddings"] = 4096.into();
    let setup = Setup::of(&fixture);
    let (pack, device) = (text(&setup.pack), phone(&setup, 4.0));
    let plan = ["plan", pack, "--device", &device];
    // Each command measures its own process, so docs/cli.md allows them two megabytes.
    let memory = format!("{}M", setup.pi2.smallest_memory(&plan) + 2);
    let run = setup.pi2.json(&["run", pack, &"x".repeat(512), "--raw", "--memory", &memory]);
    assert_eq!(setup.pi2.json(&plan)["context"], run["context"]);

    let mut bytes = std::fs::read(pack).unwrap();
    let tokenizer = bytes.windows(13).position(|it| it == b"chat_template").unwrap();
    bytes[tokenizer] ^= 1;
    setup.pi2.error(&["plan", &setup.file("damaged.pi2", bytes), "--device", &device], "checksum");
}

#[test]
fn a_plan_goes_to_standard_output_and_takes_no_idle_option() {
    let setup = Setup::new("relu_llama");
    let plan = ["plan", text(&setup.pack), "--device", &phone(&setup, 4.0)];
    let (out, notes) = setup.pi2.ok(&plan, "");
    assert!(out.contains("forecast") && notes.is_empty(), "{out} {notes}");
    assert_eq!(setup.pi2.json(&plan)["decode_accelerator_share"], 0.0);
    for option in ["--select=0.5", "--lock", "--trace=trace.json"] {
        assert_eq!(setup.pi2.output(&[&plan[..], &[option]].concat(), "").status.code(), Some(2));
    }
}

#[test]
fn a_probe_of_a_tiny_pack_is_not_remembered() {
    let setup = Setup::new("llama2");
    let (_, said) = setup.pi2.ok(&["plan", text(&setup.pack)], "");
    assert!(said.contains("this run alone") && !setup.pi2.home.join("devices").exists(), "{said}");
}

#[test]
fn a_wrong_probe_is_outvoted_by_later_ones() {
    let setup = Setup::new("llama2");
    let large = setup.folder.path().join("large.pi2");
    setup.pi2.ok(&["synth", "--layers", "16", "-o", text(&large)], "");
    let plan = |pack: &std::path::PathBuf| {
        let (out, said) = setup.pi2.ok(&["plan", text(pack), "--json"], "");
        (serde_json::from_str::<Value>(&out).unwrap()["device"].take(), said.contains("measuring"))
    };
    assert!(plan(&large).1);
    let mut files = std::fs::read_dir(setup.pi2.home.join("devices")).unwrap();
    let path = files.next().unwrap().unwrap().path();
    let mut kept: Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
    kept[0]["profile"]["memory_gb_s"] = 1e-6.into();
    std::fs::write(path, kept.to_string()).unwrap();

    let runs = [&large, &large, &large, &setup.pack].map(plan);
    assert_eq!(runs.each_ref().map(|run| run.1), [true, true, false, false]);
    assert!(runs.iter().all(|run| run.0["memory_gb_s"].as_f64() > Some(1e-3)), "{runs:?}");
    assert_eq!(runs[2], runs[3]);
}

#[test]
fn a_trace_has_each_stage_within_its_layer() {
    let setup = Setup::new("relu_llama");
    let path = setup.file("trace.json", "");
    let pack = text(&setup.pack);
    setup.pi2.error(&["run", pack, PROMPT, "--trace", pack], "is not a trace");
    setup.run(&[PROMPT, "--cache", "0", "--simulate", "emmc", "--trace", &path]);
    let events: Vec<Value> = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    let spans = |name: &'static str| {
        let named = events.iter().filter(move |event| event["name"] == name);
        named.map(|it| (it["ts"].as_f64().unwrap(), it["dur"].as_f64().unwrap()))
    };
    for name in ["FFN, prefill", "FFN, decode", "predict", "wait for flash"] {
        let is_inside = |(at, long): (f64, f64)| {
            spans("layer").any(|(start, length)| start <= at && at + long <= start + length)
        };
        assert!(spans(name).count() > 0 && spans(name).all(is_inside), "{name}");
    }
}

#[test]
fn a_run_that_ends_early_leaves_a_whole_trace() {
    let setup = Setup::new("llama2");
    let path = setup.file("trace.json", "");
    let args = ["run", text(&setup.pack), PROMPT, "--trace", &path];
    let events = || serde_json::from_slice::<Vec<Value>>(&std::fs::read(&path).unwrap()).unwrap();
    setup.pi2.smallest_memory(&args);
    assert_eq!(events().len(), 1);
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    assert!(setup.pi2.command(&args).stdout(writer).status().unwrap().success());
    assert!(events().iter().any(|event| event["name"] == "layer"));
}

#[test]
fn a_pack_made_by_the_libraries_is_timed_and_planned_without_a_model() {
    use pi2_sched::kernels::{Activation, BundleFormat, Encoding, RowFormat};
    use pi2_sched::{Bank, Builder, LayerId, Weights};

    let setup = Setup::new("llama2");
    let (path, weights) = (setup.file("ffns.pi2", ""), vec![0.01; 256 * 64]);
    let format = BundleFormat::new(RowFormat::new(Encoding::Q4, 64).unwrap(), Activation::Silu);
    let mut bank =
        Bank::quantize(format, Weights::new(&weights, &weights).gate(&weights[..])).unwrap();
    let mut builder = Builder::new(pi2_io::PackWriter::create(&path, 1).unwrap());
    builder.add_bank(LayerId(0), &bank).unwrap();
    bank.set_usage(0.25);
    (0..8).for_each(|_| _ = builder.add_bank(LayerId(1), &bank).unwrap());
    builder.finish().unwrap();

    let bench = |cache| setup.pi2.json(&["bench", &path, "-p=40", "-n=50", "--cache", cache]);
    let [resident, flash] = ["100%", "0"].map(bench);
    assert_eq!((&flash["ffns_only"], &flash["decode_tokens"]), (&json!(true), &json!(50)));
    assert_eq!((&resident["misses"], &flash["hits"]), (&json!(0), &json!(0)));
    // The dense layer, and about two experts of eight.
    let banks = flash["misses"].as_f64().unwrap() / 50.0 / 256.0;
    assert!((2.5..3.5).contains(&banks), "{banks}");

    let plan = setup.pi2.json(&["plan", &path, "--cache=25%", "--device", &phone(&setup, 1.0)]);
    assert_eq!(plan["ffn_bytes"], 9 * 256 * format.bytes());
    assert!(plan["hit_rate"].as_f64() < Some(1.0) && plan["budgets"][5]["hit_rate"] == 1.0);
    setup.pi2.error(&["bench", &path, "--memory=1M"], "the smallest that works");
    for unheeded in ["--lock", "--trace=unwritten.json"] {
        assert_eq!(setup.pi2.output(&["bench", &path, unheeded], "").status.code(), Some(2));
    }
    setup.pi2.error(&["run", &path, "hi"], "no whole model");
}
