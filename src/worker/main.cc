#include "executor/worker.h"

int main(int argc, char** argv) { return sluice::run_worker({argv + 1, argv + argc}); }
