from fewstep_cli.main import main

main(prog_name="fewstep")
