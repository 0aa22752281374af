//! The `pi2` command, on tiny models.

mod support;

use std::fs;
use std::path::PathBuf;

use serde_json::Value;
use support::{Fixture, PROMPT, Setup, backends, text};

#[test]
fn logits_do_not_depend_on_the_cache_the_threads_or_the_back_end() {
    for family in ["relu_llama", "smallthinker", "t5"] {
        let setup = Setup::new(family);
        let resident = setup.run(&[PROMPT, "--cache", "100%", "--threads", "1"]);
        assert_eq!((&resident["hit_rate"], &resident["flash_bytes"]), (&1.0.into(), &0.into()));
        for io in backends(&setup.pack) {
            for (cache, threads) in [("5%", "2"), ("50%", "1"), ("0", "3")] {
                let run = setup.run(&[PROMPT, "--cache", cache, "--threads", threads, "--io", io]);
                assert_eq!(run["logits_hash"], resident["logits_hash"], "{family} {cache} {io}");
                assert_eq!(run["io"], io);
                assert!(cache == "50%" || run["flash_bytes"].as_u64() > Some(0), "{run}");
            }
        }
        assert_ne!(setup.run(&["Another prompt"])["logits_hash"], resident["logits_hash"]);
    }
}

#[test]
fn small_thinker_asks_for_its_experts_before_attention() {
    let run = Setup::new("smallthinker").run(&[PROMPT, "--cache", "0"]);
    assert!(run["prefetch_hits"].as_u64() > Some(0), "{run}");
}

#[test]
fn text_goes_to_standard_output_and_the_summary_to_standard_error() {
    let setup = Setup::new("llama2");
    let args = ["run", text(&setup.pack), PROMPT, "-n", "12", "--kernels", "portable"];
    let (out, summary) = setup.pi2.ok(&args, "");
    assert_eq!(out.trim_end(), setup.pi2.json(&args)["text"].as_str().unwrap().trim_end());
    for expected in ["portable kernels", "tok/s", "hit rate", "read from flash"] {
        assert!(summary.contains(expected), "{summary}");
    }
}

#[test]
fn a_seed_fixes_the_text_and_greedy_needs_none() {
    let setup = Setup::new("llama2");
    let tokens = |args: &[&str]| setup.run(&[&[PROMPT], args].concat())["tokens"].clone();
    assert_eq!(tokens(&["--seed", "5"]), tokens(&["--seed", "5"]));
    assert_ne!(tokens(&["--seed", "5"]), tokens(&["--seed", "6"]));
    assert_eq!(tokens(&["--temp", "0", "--seed", "5"]), tokens(&["--top-k", "1", "--seed", "6"]));
}

#[test]
fn a_prompt_can_come_from_a_file_or_standard_input() {
    let setup = Setup::new("llama2");
    let hash = &setup.run(&[PROMPT])["logits_hash"];
    let file = setup.file("prompt.txt", format!("{PROMPT}\r\n"));
    assert_eq!(&setup.run(&["--file", &file])["logits_hash"], hash);
    let (piped, _) = setup.pi2.ok(&["run", text(&setup.pack), "-n", "12", "--json"], PROMPT);
    assert!(piped.contains(hash.as_str().unwrap()));
}

#[test]
fn an_argument_a_file_and_piped_text_make_one_prompt() {
    let setup = Setup::new("llama2");
    let file = setup.file("notes.txt", "two\n");
    for (args, whole) in [
        (&["one"][..], "one\n\nthree"),
        (&["--file", &file], "two\n\nthree"),
        (&["one", "--file", &file], "one\n\ntwo\n\nthree"),
    ] {
        let args = [&["run", text(&setup.pack), "-n", "12", "--json"], args].concat();
        let run: Value = serde_json::from_str(&setup.pi2.ok(&args, "three\n").0).unwrap();
        assert_eq!(run["logits_hash"], setup.run(&[whole])["logits_hash"], "{whole:?}");
    }
}

#[test]
#[cfg(target_os = "linux")]
fn a_slow_pipeline_is_waited_for_and_other_input_is_left_alone() {
    let setup = Setup::new("llama2");
    let list = setup.file("list.txt", "one\ntwo\n");
    // The script's own standard input is a pipe that stays open and silent.
    let script = r#"
        ask() { timeout 60 "$0" run "$pack" -n 1 --raw --json "$@"; }
        pack=$1
        (sleep 3; echo piped) | ask slow
        ask idle
        while read line; do ask "$line"; done < "$2"
        ask --file /dev/stdin < "$2"
    "#;
    let mut shell = std::process::Command::new("sh");
    shell.args(["-c", script, env!("CARGO_BIN_EXE_pi2"), text(&setup.pack), &list]);
    let (idle, _kept_open) = std::io::pipe().unwrap();
    let output = shell.stdin(idle).output().unwrap();
    let runs = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>();
    let read: Vec<_> = runs.map(|run| run.unwrap()["prefill_tokens"].take()).collect();
    assert_eq!(read, ["slow\n\npiped", "idle", "one", "two", "one\ntwo"].map(str::len));
    assert_eq!(String::from_utf8_lossy(&output.stderr).matches("is not read").count(), 3);
}

#[test]
fn characters_that_the_vocabulary_lacks_are_named() {
    let setup = Setup::new("llama2");
    let path = setup.folder.path().join("tokenizer.json");
    let mut tokenizer: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    tokenizer["model"]["vocab"].as_object_mut().unwrap().remove("{");
    fs::write(path, tokenizer.to_string()).unwrap();
    let (model, file) = (text(setup.folder.path()), setup.file("text.txt", "some { text"));
    for (args, input) in [
        (&["run", model, "a { b", "-n", "1"][..], ""),
        (&["chat", model, "-n", "1"], "a\nb { c\n"),
        (&["perplexity", model, &file, "--ctx", "8"], ""),
    ] {
        let (out, notes) = setup.pi2.ok(&[args, &["--json"]].concat(), input);
        assert_eq!(notes.matches(r#"cannot read "{""#).count(), 1, "{notes}");
        assert_eq!(serde_json::from_str::<Value>(&out).unwrap()["unknown_characters"][0], "{");
    }
    assert_eq!(setup.run(&["a { b"])["unknown_characters"], Value::Array(vec![]));
}

#[test]
fn logits_that_are_not_finite_are_an_error() {
    let mut fixture = Fixture::load("llama2");
    let norm = fixture.tensors.iter_mut().find(|(name, ..)| name == "model.norm.weight");
    norm.unwrap().2 = 3e38;
    let (folder, setup) = (fixture.write(), Setup::new("llama2"));
    let pack = text(&setup.pack);
    setup.pi2.ok(&["convert", text(folder.path()), "-o", pack, "--no-calibration"], "");
    setup.pi2.error(&["run", pack, PROMPT], "not finite");
    setup.pi2.error(&["bench", pack, "-p", "0", "-n", "2"], "not finite");
}

#[test]
fn a_typed_special_token_stays_text_unless_raw() {
    let setup = Setup::new("llama2");
    let template_tokens = "u:".len() + 1 + "a:".len();
    assert_eq!(setup.run(&["<|end|>"])["prefill_tokens"], template_tokens + "<|end|>".len());
    assert_eq!(setup.run(&["<|end|>", "--raw"])["prefill_tokens"], 1);
}

#[test]
fn generation_stops_when_the_context_is_full() {
    let setup = Setup::new("opt");
    let run = setup.run(&["abcd", "--raw", "--ctx", "8", "--temp", "0"]);
    assert_eq!((&run["ending"], &run["decode_tokens"]), (&"context".into(), &4.into()));
}

#[test]
fn chat_reuses_the_context_and_forgets_when_it_is_full() {
    let setup = Setup::new("llama2");
    let args = ["chat", text(&setup.pack), "-n", "1", "--ctx", "64", "--system", "s", "--json"];
    let (long, too_long) = ("x".repeat(45), "y".repeat(80));
    let input = format!("first question\nsecond\n{too_long}\n{long}\n/exit\nunread\n");
    let (out, notes) = setup.pi2.ok(&args, &input);
    let chat: Value = serde_json::from_str(&out).unwrap();
    let turns = chat["turns"].as_array().unwrap();
    let read: Vec<_> = turns.iter().map(|turn| turn["prefill_tokens"].as_u64().unwrap()).collect();
    assert!(matches!(read[..], [23, ..=14, 48]), "{read:?}");
    assert!(notes.contains("not sent") && notes.contains("forgot the 2 oldest"), "{notes}");
}

#[test]
fn a_full_chat_does_not_read_its_context_again_at_every_turn() {
    let setup = Setup::new("llama2");
    let input: String = (100..200).map(|turn| format!("{turn} words\n")).collect();
    let (out, notes) = setup.pi2.ok(&["chat", text(&setup.pack), "-n", "1", "--json"], &input);
    let chat: Value = serde_json::from_str(&out).unwrap();
    let turns = chat["turns"].as_array().unwrap();
    let read: Vec<_> = turns.iter().map(|turn| turn["prefill_tokens"].as_u64().unwrap()).collect();
    assert!(read.len() == 100 && notes.contains("the context is full"), "{notes}");
    // The context holds 256 tokens, and an exchange has 16.
    assert!(read.iter().all(|&read| read <= 128) && read.iter().sum::<u64>() < 3200, "{read:?}");
}

#[test]
fn chat_skips_the_whole_of_an_oversized_message() {
    let setup = Setup::new("llama2");
    let args = ["chat", text(&setup.pack), "-n", "1", "--ctx", "64", "--json"];
    let input = format!("start\\\n{}\\\r\nend\nhello\n", "y".repeat(2 << 20));
    let (out, notes) = setup.pi2.ok(&args, &input);
    let chat: Value = serde_json::from_str(&out).unwrap();
    assert_eq!((chat["turns"].as_array().unwrap().len(), &chat["prefill_tokens"]), (1, &10.into()));
    assert!(notes.contains("not sent: it is over 1.0 KiB"), "{notes}");
}

#[test]
fn chat_reports_its_finished_turns_when_one_fails() {
    let setup = Setup::new("llama2");
    let output = setup.pi2.output(&["chat", text(&setup.pack), "-n", "1", "--json"], "a\nb\n\0\n");
    let chat: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!((output.status.code(), chat["turns"].as_array().unwrap().len()), (Some(1), 2));
    assert!(String::from_utf8_lossy(&output.stderr).contains("error: standard input is not UTF-8"));
}

#[test]
fn the_hash_of_a_chat_covers_every_turn() {
    let setup = Setup::new("llama2");
    let [one, again, other] = ["one", "one", "two"].map(|first| {
        let args = ["chat", text(&setup.pack), "-n", "2", "--temp", "0", "--json"];
        let (out, _) = setup.pi2.ok(&args, &format!("{first}\n/clear\nlast\n"));
        serde_json::from_str::<Value>(&out).unwrap()["logits_hash"].take()
    });
    assert!(one == again && one != other);
}

#[test]
fn learned_positions_are_not_mistaken_for_a_small_context() {
    let setup = Setup::new("opt");
    let (pi2, pack) = (&setup.pi2, text(&setup.pack));
    pi2.error(&["bench", pack, "-p", "4096"], "lower -p");
    pi2.error(&["bench", pack, "-p", "4096", "--ctx", "256"], "lower -p");
    pi2.error(&["run", pack, "hi", "--ctx", "4096"], "at most 256");
    pi2.error(&["run", pack, &"x".repeat(300)], "no more positions");
    pi2.error(&["run", pack, PROMPT, "--ctx", "16"], "raise --ctx");
    assert!(pi2.ok(&["run", pack, &"x".repeat(250)], "").1.contains("no more positions"));
}

#[test]
fn perplexity_decodes_when_asked_to_skip_neurons() {
    let setup = Setup::new("relu_llama");
    let file = setup.file("text.txt", PROMPT);
    let args = ["perplexity", text(&setup.pack), &file, "--ctx", "32", "--select", "0.25"];
    assert_eq!(setup.pi2.json(&args)["selected_share"], 0.25);
    let (_, notes) = setup.pi2.ok(&[&args[..], &["--path", "prefill"]].concat(), "");
    assert!(notes.contains("warning: --path prefill"), "{notes}");
}

#[test]
fn perplexity_scores_what_generation_does() {
    for (family, more, path) in [
        ("predicted_llama", &[][..], "decode"),
        ("predicted_llama", &["--exact"], "prefill"),
        ("llama2", &[], "prefill"),
    ] {
        let setup = Setup::new(family);
        let file = setup.file("text.txt", PROMPT);
        let args = [&["perplexity", text(&setup.pack), &file, "--ctx", "32"], more].concat();
        let named = setup.pi2.json(&[&args[..], &["--path", path]].concat());
        assert_eq!(setup.pi2.json(&args)["logits_hash"], named["logits_hash"], "{family}");
        assert!(path == "prefill" || named["selected_share"].as_f64() < Some(1.0));
    }
}

#[test]
fn perplexity_scores_the_second_half_of_each_chunk_by_either_path() {
    let setup = Setup::new("relu_llama");
    let file = setup.file("text.txt", PROMPT.repeat(4));
    let [prefill, decode] = ["prefill", "decode"].map(|path| {
        let args = ["perplexity", text(&setup.pack), &file, "--ctx", "64", "--exact"];
        let run = setup.pi2.json(&[&args[..], &["--path", path]].concat());
        assert_eq!((&run["chunks"], &run["scored_tokens"]), (&3.into(), &(3 * 31).into()));
        run["perplexity"].as_f64().unwrap()
    });
    assert!((prefill / decode - 1.0).abs() < 0.02, "{prefill} against {decode}");
    setup.pi2.error(&["perplexity", text(&setup.pack), &file], "fewer than one chunk");
}

#[test]
fn bench_reports_the_phases_that_it_ran() {
    for family in ["mixtral", "t5"] {
        let setup = Setup::new(family);
        let bench = |args: &[&str]| setup.pi2.json(&[&["bench", text(&setup.pack)], args].concat());
        let both = bench(&["-p", "40", "-n", "5", "-d", "20", "-r", "2"]);
        assert_eq!((&both["prefill_tokens"], &both["decode_tokens"]), (&80.into(), &10.into()));
        assert!(both["time_to_first_token_ms"].is_f64() && both["latency_p99_ms"].is_f64());
        assert!(bench(&["-p", "0", "-n", "2"]).get("prefill_tok_s").is_none());
        assert!(bench(&["-p", "2", "-n", "0"]).get("decode_tok_s").is_none());
        let (out, notes) = setup.pi2.ok(&["bench", text(&setup.pack), "-p", "2", "-n", "2"], "");
        assert!(out.contains("tok/s") && notes.is_empty(), "{out} {notes}");
    }
}

#[test]
fn inspect_counts_every_weight() {
    let setup = Setup::new("llama3");
    let bytes =
        Fixture::load("llama3").tensors.into_iter().map(|(name, shape, ..)| match shape[..] {
            [rows, width] if name.contains("embed") || name.contains("v_proj") => {
                rows * width / 32 * 34
            }
            [rows, width] => rows * width / 32 * 18,
            _ => shape[0] * 4,
        });
    let report = setup.pi2.json(&["inspect", text(&setup.pack)]);
    assert_eq!(report["weight_bytes"], bytes.sum::<usize>());
    assert!(setup.pi2.ok(&["inspect", text(&setup.pack)], "").0.contains("llama"));
}

#[test]
fn too_small_a_budget_is_refused_with_one_that_works() {
    let setup = Setup::new("llama2");
    let args = ["run", text(&setup.pack), PROMPT, "-n", "4"];
    let least = setup.pi2.smallest_memory(&args);
    setup.pi2.ok(&[&args[..], &["--memory", &format!("{least}M")]].concat(), "");
    setup.pi2.error(&[&args[..], &["--memory", &format!("{}M", least - 4)]].concat(), "too small");
}

#[test]
fn bad_input_gets_one_clear_line() {
    let setup = Setup::new("llama2");
    let (pi2, pack) = (&setup.pi2, text(&setup.pack));
    pi2.error(&["run", "./absent.pi2", "hi"], "cannot open ./absent.pi2");
    pi2.error(&["run", pack, PROMPT, "--ctx", "16"], "the context holds 16");
    pi2.error(&["run", pack, &"x".repeat(300)], "the context holds 256");
    pi2.error(&["run", pack, ""], "the prompt is empty");
    pi2.error(&["perplexity", pack, pack], "binary");
    pi2.error(&["convert", pack, "-o", pack], "a pack already");
    let weights = setup.folder.path().join("model.safetensors");
    pi2.error(&["convert", text(setup.folder.path()), "-o", text(&weights)], "is not a pack");

    let bytes = fs::read(pack).unwrap();
    pi2.error(&["run", &setup.file("cut.pi2", &bytes[..bytes.len() / 2]), "hi"], "truncated");
    pi2.error(&["run", &setup.file("empty.pi2", ""), "hi"], "not a pi2 pack");
    pi2.ok(&["verify", pack], "");
    let mut open = pi2_io::Pack::open_file(pack, pi2_io::Backend::Auto).unwrap();
    let entries: Vec<_> = open.entries().map(Result::unwrap).collect();
    for entry in entries.iter().filter(|entry| entry.index() == 0) {
        let mut bytes = bytes.clone();
        bytes[entry.range().start as usize] ^= 1;
        let damaged = setup.file("damaged.pi2", bytes);
        pi2.error(&["verify", &damaged], "checksum");
        pi2.error(&["run", &damaged, PROMPT], "checksum");
    }

    setup.file("config.json", r#"{"model_type": "mamba"}"#);
    pi2.error(&["run", text(setup.folder.path()), "hi"], "`mamba` is not supported");
}

#[test]
fn wrong_usage_exits_with_two() {
    let setup = Setup::new("llama2");
    let pack = text(&setup.pack);
    for option in
        ["--memory=lots", "--cache=200%", "--threads=0", "--io=x", "--kernels=x", "--quant=q8"]
    {
        assert_eq!(setup.pi2.output(&["run", pack, "hi", option], "").status.code(), Some(2));
    }
    let source = text(setup.folder.path());
    for args in [
        &["run", pack, "hi", "--cache=0.5"][..],
        &["run", source, "hi", "--quant=q8", "--rounding=fitted"],
        &["convert", source, "-o", pack, "--quant=q8", "--rounding=fitted"],
        &["synth", "--gguf", "-o", &setup.file("synth.pi2", "")],
    ] {
        assert_eq!(setup.pi2.output(args, "").status.code(), Some(2), "{args:?}");
    }
}

#[test]
fn a_closed_pipe_ends_quietly() {
    let setup = Setup::new("llama2");
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let output = setup.pi2.command(&["run", text(&setup.pack), PROMPT]).stdout(writer).output();
    let output = output.unwrap();
    assert_eq!((output.status.code(), &output.stderr[..]), (Some(0), &b""[..]));
}

#[test]
fn a_folder_is_converted_once_even_by_two_at_a_time() {
    let setup = Setup::new("llama2");
    let args = ["run", text(setup.folder.path()), PROMPT, "-n", "12"];
    let children = [(); 2].map(|()| setup.pi2.command(&args).spawn().unwrap());
    let outputs = children.map(|child| child.wait_with_output().unwrap());
    assert!(outputs.iter().all(|output| output.status.success()), "{outputs:?}");
    let wrote = outputs.iter().filter(|it| String::from_utf8_lossy(&it.stderr).contains("wrote"));
    assert_eq!(wrote.count(), 1);
    assert!(!setup.pi2.ok(&args, "").1.contains("converting"));

    let [cached] = &setup.cached_packs()[..] else { panic!("{:?}", setup.cached_packs()) };
    let whole = fs::read(cached).unwrap();
    assert!(whole == fs::read(&setup.pack).unwrap());
    fs::write(cached, &whole[..whole.len() / 2]).unwrap();
    assert!(setup.pi2.ok(&args, "").1.contains("converting"));

    setup.pi2.ok(&[&args[..], &["--quant", "q8"]].concat(), "");
    assert_eq!(setup.cached_packs().len(), 2);
}

#[test]
fn first_use_goes_by_the_calibration_text_and_refuses_a_pipe() {
    let setup = Setup::new("llama2");
    let args = ["run", text(setup.folder.path()), "hi", "-n", "1", "--calibration"];
    let packs = [12, 12, 13].map(|copies| {
        let file = setup.file("calibration.txt", PROMPT.repeat(copies));
        setup.pi2.ok(&[&args[..], &[&file]].concat(), "");
        <[_; 1]>::try_from(setup.cached_packs()).unwrap()
    });
    assert!(packs[0] == packs[1] && packs[1] != packs[2], "{packs:?}");
    if cfg!(unix) {
        setup.pi2.error(&[&args[..], &["/dev/stdin"]].concat(), "`pi2 convert`");
    }
}

#[test]
fn a_conversion_that_fails_halfway_leaves_nothing() {
    let setup = Setup::new("llama2");
    let mut fixture = Fixture::load("llama2");
    let late = fixture.tensors.iter_mut().find(|(name, ..)| name.contains("1.mlp.up"));
    late.unwrap().2 = f32::INFINITY;
    let folder = fixture.write();
    let output = setup.pi2.output(&["run", text(folder.path()), "hi"], "");
    let stderr = String::from_utf8(output.stderr).unwrap();
    assert_eq!((output.status.code(), stderr.matches("error:").count()), (Some(1), 1), "{stderr}");
    assert_eq!(setup.cached_packs(), [] as [PathBuf; 0]);
}
