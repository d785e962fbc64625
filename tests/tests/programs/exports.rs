//! A function that the preload library hooks may be the program's too, or another library's.

use sidelane_tests::{LATENCY, PORT, Rig, assert_explained};

use crate::rig::{assert_accelerated, compile, launched, session, shell};

#[test]
fn erlang_is_accelerated() {
    const ECHO: &str = "
        main(_) ->
            {ok, Listener} = gen_tcp:listen(PORT, [binary, {nodelay, true}]),
            {ok, Socket} = gen_tcp:accept(Listener),
            echo(Socket).
        echo(Socket) ->
            receive {tcp, _, Data} -> gen_tcp:send(Socket, Data), echo(Socket); {tcp_closed, _} -> halt() end.";
    let rig = Rig::new();
    rig.write("echo.erl", ECHO.replace("PORT", &PORT.to_string()));
    assert_accelerated(&rig, &launched("escript echo.erl"));
    let halt = "erl -noshell -eval 'halt().'";
    shell(&rig, &format!("./sidelane run {halt} && SIDELANE_DISABLE=1 LD_PRELOAD=$PWD/libsidelane_preload.so {halt}"))
        .success();
}

#[test]
fn the_executable_may_export_them() {
    let rig = Rig::new();
    compile(&rig, "-rdynamic echo.c exports.c");
    assert_eq!(assert_accelerated(&rig, &launched("./a.out")).stdout, "own sigaction\n");
}

#[test]
fn a_library_may_export_them() {
    let rig = Rig::new();
    compile(&rig, "-shared -fPIC -o exports.so exports.c");
    compile(&rig, "echo.c ./exports.so");
    let (share, run) = session(&rig, &launched("./a.out"));
    assert_eq!(run.stdout, "own sigaction\n");
    share.assert_bypassed();
}

#[test]
fn disabling_loads_nothing() {
    let rig = Rig::new();
    for outer in [String::new(), format!("./sidelane run {LATENCY}")] {
        let run = shell(&rig, &format!("LD_PRELOAD=libm.so.6 {outer} ./sidelane run --disable cat /proc/self/maps"))
            .success();
        assert!(run.stdout.contains("libm.so") && !run.stdout.contains("libsidelane"), "{run}");
        assert_explained(&run.stderr, &["--disable"]);
    }
}
