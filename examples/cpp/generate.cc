// Streams a continuation of some token ids: generate MODEL_FOLDER ID...

#include <sluice/engine.h>

#include <iostream>
#include <string>

int main(int argc, char** argv) {
  if (argc < 3) {
    std::cerr << "usage: generate MODEL_FOLDER TOKEN_ID...\n";
    return 2;
  }
  try {
    sluice::Request request;
    for (int i = 2; i < argc; ++i) request.prompt.push_back(std::stoi(argv[i]));
    request.params.temperature = 0;
    request.params.max_tokens = 16;

    sluice::Engine engine(argv[1]);
    for (sluice::Stream stream = engine.submit({request}); !stream.done();) {
      for (const sluice::Output& output : stream.next()) {
        for (const sluice::Token token : output.tokens) std::cout << token << ' ' << std::flush;
        if (output.finish_reason == sluice::FinishReason::kError) throw sluice::Error(output.error);
      }
    }
    std::cout << '\n';
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
